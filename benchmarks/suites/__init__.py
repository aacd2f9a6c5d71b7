"""Each module here is a suite.

Its docstring's first line is its title. `run()` is called on every rank, and yields the rows of its
table. It may set `RANKS` (2 by default) and `ENVIRONMENT`. In place of `RANKS`, `HOSTS` gives the
ranks on each of several hosts, which test/hosts/namespaces.py makes and joins at 1 Gbit/s.
Frameworks are imported on the ranks only, since the driver reads those constants from the source.
"""
