"""Looks at the processes of a test's meshes, and drives one in a terminal."""

import contextlib
import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time
from pathlib import Path

AWKWARD_WORDS = ["two words", "it's", '"quoted"', "$HOME;`id`", "", "[a,b]", "--json", "é\\\n*"]
SHOW_WORDS = "import json, sys; print(json.dumps(sys.argv[1:]))"


def with_text_in(part, text):
    found = []
    for file in Path("/proc").glob(f"[0-9]*/{part}"):
        with contextlib.suppress(OSError):
            if text.encode() in file.read_bytes():
                found.append(int(file.parent.name))
    return [pid for pid in found if pid != os.getpid()]


def state_of(pid):
    """The kernel's letter for it. One that has gone counts as a zombie, "Z"."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def holders_of(token):
    """Every process that a test started has that test's random token in its environment."""
    return with_text_in("environ", token)


class Terminal:
    def __init__(self, *command):
        self.end, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 120, 0, 0))
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm"},
        )
        os.close(theirs)
        self.unread = ""

    def type(self, keys):
        os.write(self.end, keys.encode())

    def expect(self, pattern):
        deadline = time.monotonic() + 30
        while not (match := re.search(pattern, self.unread)):
            ready, _, _ = select.select([self.end], [], [], max(deadline - time.monotonic(), 0))
            assert ready, f"no {pattern!r} in {self.unread!r}"
            self.unread += os.read(self.end, 65536).decode(errors="replace")
        self.unread = self.unread[match.end() :]
        return match

    def echoes(self):
        return bool(termios.tcgetattr(self.end)[3] & termios.ECHO)
