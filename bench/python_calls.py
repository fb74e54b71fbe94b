"""Small operations between two Python processes, in turns with the least that each could cost."""

import argparse
import ctypes
import json
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from comparison.exiting import end_process
from turns import medians, timed

import shardwire as sw

ROUNDS, CALLS, ARGUMENT_BYTES = 30, 200, 64 << 20
Trials = dict[str, Callable[[], float]]


def echo(self: object, value: int) -> int:
    return value


def echo_class(bases: tuple[type, ...], mark: Callable[[Any], Any]) -> Any:
    return type("Echo", bases, {"echo": mark(echo)})


class Peer(sw.Actor):
    echo = sw.endpoint(echo)

    @sw.endpoint
    def last_of(self, tensor: torch.Tensor) -> int:
        return int(tensor[-1])

    @sw.endpoint
    def expose(self) -> tuple[sw.Handle, int, int]:
        self.word = torch.tensor([7])
        self.buffer = sw.Buffer(self.word)
        return self.buffer.handle, os.getpid(), self.word.data_ptr()


def checked(call: Callable[[int], int]) -> Callable[[], float]:
    def once() -> None:
        if call(7) != 7:
            raise SystemExit("a wrong answer came")

    return partial(timed, once, CALLS)


def start_socket_echo(stack: ExitStack) -> Callable[[int], int]:
    """To a forked process, over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        own = stack.enter_context(socket.create_connection(server.getsockname()))
        other, _ = server.accept()
    for end in own, other:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if os.fork() == 0:
        own.close()
        while data := other.recv(64):
            other.send(data)
        os._exit(0)
    other.close()

    def call(value: int) -> int:
        own.send(value.to_bytes(8))
        return int.from_bytes(own.recv(64))

    return call


def library_calls(stack: ExitStack) -> Trials:
    import monarch.actor
    import ray

    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
    of_ray = ray.remote(echo_class((), lambda method: method)).remote()
    procs = monarch.actor.this_host().spawn_procs(per_host={"n": 1})
    stack.callback(lambda: procs.stop().get())
    of_monarch = procs.spawn("echo", echo_class((monarch.actor.Actor,), monarch.actor.endpoint))
    return {
        f"Ray {version('ray')}": checked(lambda value: ray.get(of_ray.echo.remote(value))),
        f"Monarch {version('torchmonarch')}": checked(
            lambda value: of_monarch.echo.call_one(value).get()
        ),
    }


def small_reads(peer: Any) -> Trials:
    handle, pid, address = peer.expose.call_one().get()
    word, readv = torch.tensor([0]), ctypes.CDLL(None).process_vm_readv
    here, there = ((ctypes.c_size_t * 2)(one, 8) for one in (word.data_ptr(), address))

    def trial(read: Callable[[], object]) -> float:
        word.zero_()
        seconds = timed(read, 10 * CALLS)
        if int(word) != 7:
            raise SystemExit("wrong bytes arrived")
        return seconds

    return {
        "Shardwire": partial(trial, lambda: handle.read_into(word).get()),
        "process_vm_readv": partial(trial, lambda: readv(pid, here, 1, there, 1, 0)),
    }


def large_argument(peer: Any) -> Trials:
    source, target = (torch.full([ARGUMENT_BYTES // 8], 7) for _ in range(2))

    def call() -> None:
        if peer.last_of.call_one(source).get() != 7:
            raise SystemExit("wrong bytes arrived")

    def copy() -> None:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), ARGUMENT_BYTES)

    return {"Shardwire": partial(timed, call), "memcpy": partial(timed, copy)}


def report(title: str, trials: Trials) -> None:
    took = medians(trials, ROUNDS)
    own = took.pop("Shardwire")
    peers = {name: {"us": 1e6 * one, "ours_takes": own / one} for name, one in took.items()}
    print(json.dumps({"work": title, "shardwire_us": 1e6 * own, **peers}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-libraries", action="store_true", help="leave out Ray and Monarch")
    options = parser.parse_args()
    with ExitStack() as stack:
        bare = {"socket echo": checked(start_socket_echo(stack))}
        peer = stack.enter_context(sw.spawn_procs({"n": 1})).spawn("peer", Peer)
        ours = {"Shardwire": checked(lambda value: peer.echo.call_one(value).get())}
        report("call_one", ours | bare)
        report("a read of 8 bytes", small_reads(peer))
        report("an argument of 64 MiB", large_argument(peer))
        if not options.no_libraries:  # Last, since their processes are never quite idle.
            report("call_one", ours | library_calls(stack))


if __name__ == "__main__":
    main()
    end_process()
