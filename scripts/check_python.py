"""Stops `make` with a plain message before it spends minutes installing for an unsuitable Python."""

import platform
import sys
import sysconfig

problem = "This is Python " + platform.python_version() + ", and "
remedy = "Install Python 3.11 and run, for example: make PYTHON=/usr/bin/python3.11 train"
if not (3, 11) <= sys.version_info[:2] <= (3, 12):
    sys.exit(problem + "foundry-ext needs 3.11 or 3.12. " + remedy)
if "--no-xla" in sys.argv:
    sys.exit()
if sys.version_info[:2] != (3, 11):
    sys.exit(problem + "the pinned torch_xla needs 3.11. " + remedy + "\nOr leave XLA out: docs/install.md")
# Debian's interpreter is linked statically, with the library in a package of its own.
if not sysconfig.get_config_var("Py_ENABLE_SHARED"):
    import ctypes.util

    if ctypes.util.find_library("python3.11") is None:
        sys.exit("This Python has no shared libpython3.11, which torch_xla needs. " + remedy)
