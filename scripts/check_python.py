"""Stops `make` with a plain message before it spends minutes installing for an unsuitable Python."""

import os
import platform
import sys
import sysconfig

problem = "This is Python " + platform.python_version() + ", and "
remedy = "Install Python 3.11 and run, for example: make PYTHON=/usr/bin/python3.11 train"
if not (3, 11) <= sys.version_info[:2] <= (3, 13):
    sys.exit(problem + "foundry-ext needs 3.11, 3.12 or 3.13. " + remedy)
# Debian's interpreter is linked statically, with the library in a package of its own. conda's is beside it.
library = "python" + sysconfig.get_python_version()
if "--no-xla" not in sys.argv and not os.path.exists(f"{sys.base_prefix}/lib/lib{library}.so.1.0"):
    import ctypes.util

    if ctypes.util.find_library(library) is None:
        sys.exit(f"This Python has no shared lib{library}, which torch_xla needs. " + remedy)
