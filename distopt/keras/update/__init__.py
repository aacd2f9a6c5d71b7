"""The way of a gradient, written once for every family of optimizers and every framework."""
