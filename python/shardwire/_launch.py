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
    """Starts one process for each rank of a mesh, as `shardwire launch` does.

    The ranks run this interpreter with this `sys.path`, and their output goes to this process's
    `sys.stdout` and `sys.stderr`. Unless they are detached, they end at `ProcMesh.stop`, at the end
    of a `with` block, or with this process. The page "Launchers" has the details.

    Args:
        shape: The mesh's dimensions and their sizes, such as `{"dp": 2, "tp": 4}` or `"dp=2,tp=4"`.
        on: Where the ranks run: on this host, on other hosts through ssh, or through Slurm.
        name: A name by which `attach`, `shardwire ps` and the REPL find the mesh.
        detach: Whether the mesh outlives this process. It needs a `name`.
        torch_env: Whether the ranks get `RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `LOCAL_WORLD_SIZE`,
            `MASTER_ADDR` and `MASTER_PORT`, as under torchrun.
        hosts: For ssh, the hosts, which must log in without a prompt. Each gets an equal share of
            neighbouring ranks.
        nodes: For Slurm, the number of nodes. With 0 it is the size of a first dimension named
            `hosts` or `nodes`, or else 1.
        launcher_args: More arguments for ssh or srun, such as `["--partition=gpu"]`.
        env: Environment variables to set for the ranks.
        restarts: How many times each rank is started again after it has failed.
        log_dir: A folder on each rank's host, in which it also writes its output to `rank-N.log`.
        bind: `"auto"` binds each rank to a share of the cores near its GPU, `"cores"` divides the
            cores even where there is no GPU, and `"none"` binds nothing.
        program: The command that each rank runs in place of Python, as a list of words. Use it for
            a program that hosts C++ actors.
        timeout: Seconds for the hosts to answer, and again for the ranks to join. Time in Slurm's
            queue does not count.
        grace: Seconds from a SIGTERM that a scheduler sends until the ranks get SIGKILL. The
            default is 30 under Slurm and Kubernetes, and otherwise 2.

    Returns:
        The mesh of processes.

    Raises:
        ArgumentError: The shape or an option is invalid, or a running mesh has this name.
        TypeError: `hosts`, `launcher_args` or `program` is one string and not a list.
        Error: A host or a rank has failed to start, or has not started within `timeout`.

    Threads:
        Any thread may call it. It blocks until the ranks have joined, and Ctrl-C then ends them. A
        thread of Shardwire's prints their output.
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
    """Finds a running mesh by its name, and shows its output from now on.

    To host Python actors, a mesh that `shardwire launch` or any other launcher starts must run
    `python -m shardwire.rank` as its program.

    Args:
        name: The name that the mesh was launched with.

    Returns:
        The mesh. Leaving a `with` block does not stop it.

    Raises:
        ArgumentError: This user has no mesh of that name.
        PeerLostError: The mesh cannot be reached.

    Threads:
        Any thread may call it. It blocks until the mesh has answered.
    """
    runtime = _runtime.current()
    found = Future[_core.ProcMesh](_core.attach(runtime.native, name, None)).get()
    if found.id not in runtime.shown_meshes:
        output = runtime.serve("output", _show, outlives=True)
        found = Future[_core.ProcMesh](_core.attach(runtime.native, name, output)).get()
        runtime.shown_meshes.add(found.id)
    return ProcMesh(found)
