"""Runs the program. Ranks import this too, so it stays clear of PyTorch, which loads slowly."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from threading import current_thread, main_thread

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("SHARDWIRE_TEST_BUILD", ROOT / "build")) / "bin"
PROGRAM = BIN / "shardwire"
RANK = BIN.parent / "tests" / "bin" / "mesh_rank"

# A shell starts background jobs with Ctrl-C ignored, which the programs would inherit.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN and current_thread() is main_thread():
    signal.signal(signal.SIGINT, signal.default_int_handler)


def run(*arguments, in_vm=False, **options):
    command = [*([ROOT / "dev", "vm"] if in_vm else []), PROGRAM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)


def run_json(*arguments, **options):
    result = run(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def reshard(model, source, target, *more, transport="auto"):
    layouts = [*(["--from", source] if source else []), "--to", target]
    return run_json(
        "reshard", model, *layouts, "--transport", transport, *more, in_vm=transport == "verbs"
    )


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result
