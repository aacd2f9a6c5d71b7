"""Runs first in every process that the tests start."""

import gc
import sys

# Whole lines, which the output of other ranks cannot split.
for stream in (sys.stdout, sys.stderr):
    stream.reconfigure(line_buffering=True, write_through=False)

# Collections take a fifth of the time in which a framework is imported.
gc.set_threshold(100_000, 20, 100)
