"""Makes the tests' processes write whole lines, which the output of other ranks cannot split."""

import sys

for stream in (sys.stdout, sys.stderr):
    stream.reconfigure(line_buffering=True, write_through=False)
