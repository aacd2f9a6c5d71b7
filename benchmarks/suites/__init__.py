"""Each module here is a suite.

Its docstring's first line is its title. `run()` is called on every rank, and yields the rows of its
table. It may set `RANKS` (2 by default), `ENVIRONMENT` and `ONLY_ON_REQUEST`. Frameworks are
imported on the ranks only, since the driver reads those constants from the source.
"""
