"""Starts real ranks for the tests. conftest.py explains how a test uses them."""
