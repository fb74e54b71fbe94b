"""Runs programs that need an interpreter of their own."""

import os
import subprocess
import sys
import textwrap

PRELUDE = (
    "import gc, os, signal, sys, threading, time\nimport numpy as np\nimport shardwire as sw\n"
)


def run_script(text, **variables):
    """It must exit with 0, and say nothing on standard error. Gives its output."""
    # From 3.12, Python itself warns of every fork in a process that has threads.
    command = [sys.executable, "-Wignore:This process (pid=:DeprecationWarning"]
    command += ["-c", PRELUDE + textwrap.dedent(text)]
    env = os.environ | variables
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout
