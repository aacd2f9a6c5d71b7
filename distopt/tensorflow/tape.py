"""A gradient tape whose gradients are reduced over the ranks."""

from distopt.tensorflow.reduced import is_reduced

__all__ = ["is_reduced"]
