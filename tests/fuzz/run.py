"""Fuzzes each target from its corpus, and keeps the fewest inputs that reach all that it found."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CORPUS = Path(__file__).with_name("corpus")


def escaped(data):
    return re.sub(rb"[^ -\[\]-~]", lambda found: b"\\x%02x" % found[0][0], data)


def unescaped(line):
    return re.sub(rb"\\x(..)", lambda found: bytes([int(found[1], 16)]), line)


def fuzz(program, name, seconds, folder):
    file, found, kept = CORPUS / f"{name}.txt", folder / "found", folder / "kept"
    found.mkdir()
    kept.mkdir()
    for number, line in enumerate(file.read_bytes().splitlines()):
        (found / str(number)).write_bytes(unescaped(line))
    limits = ["-max_len=1024", "-timeout=30", "-malloc_limit_mb=256", "-print_funcs=0"]
    command = [program, *limits, f"-artifact_prefix={folder}/failed-"]
    how = {"env": os.environ | {"FUZZ_TARGET": name}, "capture_output": True, "errors": "replace"}
    result = subprocess.run([*command, f"-max_total_time={seconds}", found], **how)
    if result.returncode != 0:
        print(re.sub(r'(?m)^(#\d+\t|".* # Uses: ).*\n', "", result.stderr)[-8000:])
        for failed in folder.glob("failed-*"):
            print(f"{name} failed on: {escaped(failed.read_bytes()).decode()}")
        return False
    print(f"{name}: {result.stderr.splitlines()[-1]}", flush=True)
    # By edges alone, without their counts, which keeps the corpus small.
    subprocess.run([*command, "-merge=1", "-use_counters=0", kept, found], **how, check=True)
    lines = sorted(escaped(one.read_bytes()) for one in kept.iterdir())
    file.write_bytes(b"".join(line + b"\n" for line in lines))
    return True


def main():
    names = sorted(file.stem for file in CORPUS.iterdir())
    parser = argparse.ArgumentParser(prog="./dev fuzz", description=__doc__)
    parser.add_argument("program", help=argparse.SUPPRESS)
    parser.add_argument("--targets", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=int, default=120, help="for each target")
    options = parser.parse_args()
    passed = []
    for name in options.targets:
        with tempfile.TemporaryDirectory() as folder:
            passed.append(fuzz(options.program, name, options.seconds, Path(folder)))
    return 0 if all(passed) else 1


sys.exit(main())
