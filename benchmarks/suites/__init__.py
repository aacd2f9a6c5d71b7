"""Each module here is a suite.

Its docstring's first line is its title. `run()` is called on every rank, and yields the rows of its
table. It may set `RANKS` (2 by default) and `ENVIRONMENT`. Frameworks are imported on the ranks
only, since the driver reads those two constants from the source.
"""
