"""Runs on each host, and does there what the driver asks: one request for each connection."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import traceback
from pathlib import Path

from .buffers import churner, stranger
from .line import Line
from .store import store_client, store_launcher
from .tables import table_rank
from .weights import generator, trainer

ROLES = [churner, generator, store_client, store_launcher, stranger, table_rank, trainer]
PR_SET_CHILD_SUBREAPER = 36


def descendants():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    parents = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent = file.read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                parents[int(file.parent.name)] = int(parent)
    found = [os.getpid()]
    for pid in found:
        found += [child for child, parent in parents.items() if parent == pid]
    return found[1:]


def become(connection, role, rank, life, seed, patience, settings):
    """Forking spares each life the imports. The deputy itself never starts a runtime."""
    line = Line(connection, life, seed, patience)
    try:
        os.environ.update(settings)
        line.ask("born", pid=os.getpid())
        next(one for one in ROLES if one.__name__ == role)(line, rank)
    except BaseException:
        line.tell("exception", text=traceback.format_exc())
    finally:
        os._exit(1)


def send_signal(pid, number):
    if pid in descendants():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def shell(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    return done.returncode, done.stderr


def serve(listener):
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Leaked processes stay in sight.
    services = {"descendants": descendants, "signal": send_signal, "shell": shell}
    while True:
        with listener.accept()[0] as connection, connection.makefile("rw") as stream:
            name, arguments = json.loads(stream.readline())
            if name == "quit":
                for pid in descendants():
                    send_signal(pid, signal.SIGKILL)
                return
            if name != "start":
                print(json.dumps(services[name](**arguments)), file=stream)
            elif os.fork() == 0:
                listener.close()
                become(connection, **arguments)
