"""The collectives, written once for every kind of tensor."""
