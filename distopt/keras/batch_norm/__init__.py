"""Batch normalisation over ranks and passes, for `layers` and for Keras's own."""
