"""What a child process finds as `horovod`. It installs the finder, and gives way to its module."""

import importlib
import sys

from distopt.horovod import install

if __name__ == "horovod":
    install()
    sys.modules.pop(__name__, None)
    importlib.import_module(__name__)
