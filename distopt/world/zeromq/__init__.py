"""A job without MPI: its ranks meet in a store, and then talk over ZeroMQ."""
