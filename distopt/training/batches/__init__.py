"""Divides batches and data sets among ranks and passes."""
