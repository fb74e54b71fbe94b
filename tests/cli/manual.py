"""Takes examples out of the manual, whose sources are pages, docstrings and comments."""

import ast
import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from harness import BIN, ROOT


class Block(NamedTuple):
    page: str
    language: str
    file_name: str
    code: str


def blocks(page):
    text = re.sub(r"(?m)^ */// ?", "", (ROOT / page).read_text())
    found = re.findall(r'(?ms)^ *```(\w*)(?: title="(.*?)")?\n(.*?)^ *```', text)
    return [Block(page, language, name, textwrap.dedent(code)) for language, name, code in found]


def block(page, words):
    """The code of the one block that has these words, and is not a file to save."""
    (found,) = [one.code for one in blocks(page) if words in one.code and not one.file_name]
    return found


def save_files(page):
    """Writes the blocks that have a file's name into the current folder."""
    for one in blocks(page):
        if one.file_name:
            Path(one.file_name).write_text(one.code)


def untaken_blocks():
    """Those that no test asks for with `block` or `save_files`."""
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("python/**/*.py")]
    for layer in "base", "tensor", "net", "transport", "actors", "services", "runtime":
        pages += ROOT.glob(f"{layer}/**/*.hpp")
    left = [one for page in sorted(pages) for one in blocks(str(page.relative_to(ROOT)))]
    tests = "\n".join(one.read_text() for one in ROOT.glob("tests/**/*.py"))
    for arguments in re.findall(r'\bblock\(\s*("[^"]+",\s*"[^"]+")\s*\)', tests):
        page, words = ast.literal_eval(arguments)
        left = [one for one in left if (one.page, one.code) != (page, block(page, words))]
    saved = re.findall(r'\bsave_files\("([^"]+)"\)', tests)
    return [one for one in left if not (one.file_name and one.page in saved)]


def as_installed(**variables):
    """The environment of a user who has `shardwire` and this Python in PATH."""
    path = os.pathsep.join([str(BIN), os.path.dirname(sys.executable), os.environ["PATH"]])
    return os.environ | {"PATH": path} | variables


def shell(script, prefix=(), **variables):
    options = {"env": as_installed(**variables), "stdin": subprocess.DEVNULL, "timeout": 1800}
    return subprocess.check_output([*prefix, "bash", "-ec", script], text=True, **options)


@contextlib.contextmanager
def left_running(script, prefix=(), stdout=None, **variables):
    """As in a terminal of its own, where Ctrl-C ends it."""
    command = [*prefix, "bash", "-ec", script]
    options = {"env": as_installed(**variables), "stdin": subprocess.DEVNULL, "stdout": stdout}
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)
