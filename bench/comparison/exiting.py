"""How a benchmark ends."""

import atexit
import os
import sys
from typing import NoReturn


def end_process() -> NoReturn:
    """Runs the exit handlers but not the interpreter's teardown, in which Monarch may abort."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)
