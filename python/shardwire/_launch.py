"""Starting meshes, and finding them again."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Literal

from . import _core, _runtime
from ._futures import Future
from ._meshes import ProcMesh, shape_text

COMMAND = os.path.join(os.path.dirname(_core.__file__), "bin", "shardwire")

# Ranks import what the caller can, from the same folders.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "import shardwire.rank; shardwire.rank.main()"
)


def _show(line: tuple[str, bool]) -> None:
    text, is_error = line
    stream = sys.stderr if is_error else sys.stdout
    stream.write(text + "\n")
    stream.flush()


def _words(given: Sequence[str | os.PathLike[str]], what: str) -> list[str]:
    if isinstance(given, str | os.PathLike):
        raise TypeError(f"{what} is one string; pass a list of them")
    return [os.fspath(one) for one in given]


def spawn_procs(
    shape: Mapping[str, int] | str,
    *,
    on: Literal["local", "ssh", "slurm"] = "local",
    name: str | None = None,
    detach: bool = False,
    torch_env: bool = True,
    hosts: Sequence[str] = (),
    nodes: int = 0,
    launcher_args: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    restarts: int = 0,
    log_dir: str | os.PathLike[str] | None = None,
    bind: Literal["auto", "cores", "none"] = "auto",
    program: Sequence[str | os.PathLike[str]] | None = None,
    timeout: float = 120,
    grace: float | None = None,
) -> ProcMesh:
    """Starts one process for each rank of `shape`, such as `{"dp": 2, "tp": 4}`.

    The options are those of `shardwire launch`. Unless detached, the processes end at `stop`, at
    the end of a `with` block, or with this process. `program` is for ranks that host C++ actors.
    """
    folders = json.dumps([one for one in sys.path if isinstance(one, str)])
    options = {
        "program": _words(program or [sys.executable, "-u", "-c", _BOOTSTRAP, folders], "program"),
        "on": on,
        "hosts": _words(hosts, "hosts"),
        "nodes": nodes,
        "launcher_args": _words(launcher_args, "launcher_args"),
        "env": dict(env or {}),
        "name": name or "",
        "detach": bool(detach),
        "restarts": restarts,
        "log_dir": os.path.abspath(log_dir) if log_dir else "",
        "torch_env": bool(torch_env),
        "bind": bind,
        "keeper": os.environ.get("SHARDWIRE_PROGRAM") or COMMAND,
        "timeout": timeout,
        "grace": grace,
    }
    text = shape_text(shape)
    runtime = _runtime.current(is_for_other_hosts=on in ("ssh", "slurm"))
    output = runtime.serve("output", _show, outlives=True)
    pending = _core.spawn_procs(runtime.native, text, options, output)
    made = Future[_core.ProcMesh](pending, cancels=True).get()
    runtime.shown_meshes.add(made.id)
    return ProcMesh(made, stops_on_exit=not detach)


def attach(name: str) -> ProcMesh:
    """Finds a named mesh. Leaving a `with` block does not stop it."""
    runtime = _runtime.current()
    found = Future[_core.ProcMesh](_core.attach(runtime.native, name, None)).get()
    if found.id not in runtime.shown_meshes:
        output = runtime.serve("output", _show, outlives=True)
        found = Future[_core.ProcMesh](_core.attach(runtime.native, name, output)).get()
        runtime.shown_meshes.add(found.id)
    return ProcMesh(found)
