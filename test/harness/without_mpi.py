"""`distoptrun --gloo`, with mpirun's -n and without the tags, so that a test can use either."""

import re
import sys

from distopt.cli import run
from distopt.launching.output import Stream

write = Stream._write
Stream._write = lambda self, text: write(self, re.sub(rb"(?m)^\[\d+\]<std(out|err)>:", b"", text))
size = sys.argv.index("-n")
sys.exit(run.main(["--gloo", *sys.argv[1:size], "-np", *sys.argv[size + 1 :]]))
