"""Make a virtual environment, or say what this Python lacks for one. It must also run on a Python that is too old."""

import sys

OLDEST = (3, 11)

if sys.version_info < OLDEST:
    found = sys.executable + " is " + sys.version.split()[0]
    sys.exit("Seamline needs Python 3.11 or later, and " + found + ". Name one: make install SYSTEM_PYTHON=python3.12")

try:
    import ensurepip  # noqa: F401  Debian ships `venv` without it
    import venv
except ImportError:
    package = "python" + ".".join(map(str, sys.version_info[:2])) + "-venv"
    sys.exit("This Python cannot make a virtual environment. On Debian or Ubuntu: apt install " + package)

venv.create(sys.argv[1], symlinks=True, with_pip=True)
