"""The `shardwire` command."""

import os
import signal
import sys

from ._launch import COMMAND


def main() -> None:
    # Python ignores these, and a program that it becomes would too.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    if "repl" in sys.argv:
        # A wheel's own ncurses would look for terminals only where the wheel was built.
        os.environ.setdefault("TERMINFO_DIRS", "/etc/terminfo:/lib/terminfo:/usr/share/terminfo")
    os.execv(COMMAND, [COMMAND, *sys.argv[1:]])


if __name__ == "__main__":
    main()
