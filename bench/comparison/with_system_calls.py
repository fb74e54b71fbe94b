"""Bare loops of the system calls that Shardwire's reads are made of, as limits.

Column slices are packed beforehand and outside the time, and nothing guards a version.
"""

import ctypes
import fcntl
import mmap
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .rank import PackingRank

_libc = ctypes.CDLL(None, use_errno=True)
_libc.process_vm_readv.restype = _libc.vmsplice.restype = ctypes.c_ssize_t
_HUGE_PAGE = 2 << 20


def _iovec(address: int, size: int) -> Any:
    return (ctypes.c_size_t * 2)(address, size)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class _BareRank(PackingRank):
    sends_first = False

    def gather_into_huge_pages(self) -> None:
        """The kernel pins each page that it takes from a source."""
        block = mmap.mmap(-1, sum(one.nbytes for one in self.dense) + _HUGE_PAGE, mmap.MAP_PRIVATE)
        block.madvise(mmap.MADV_HUGEPAGE)
        rest = torch.frombuffer(block, dtype=torch.bfloat16)
        for index, one in enumerate(self.dense):
            self.dense[index] = rest[: one.numel()].view(one.shape).copy_(one)
            rest = rest[one.numel() :]


class ProcessReads(_BareRank):
    """One `process_vm_readv` for each piece."""

    def offer(self) -> Any:
        if self.is_source:
            self.gather_into_huge_pages()
        places = zip(self.pieces, self.dense, strict=True)
        return os.getpid(), {(one.reader, one.tensor): room.data_ptr() for one, room in places}

    def connect(self, offers: list[Any]) -> None:
        self.reads = []
        for one, room in [] if self.is_source else zip(self.pieces, self.dense, strict=True):
            pid, addresses = offers[one.source]
            there = addresses[one.reader, one.tensor]
            self.reads.append((pid, *(_iovec(at, room.nbytes) for at in (room.data_ptr(), there))))

    def send(self) -> None:
        pass

    def receive(self) -> None:
        for pid, here, there in self.reads:
            _checked(_libc.process_vm_readv(pid, here, 1, there, 1, 0))


class Sockets(_BareRank):
    """`vmsplice` and `splice` at a source, and `recv` at a reader, on a thread for each pair."""

    def offer(self) -> Any:
        if not self.is_source:
            self.servers = {
                source: socket.create_server(("127.0.0.1", 0))
                for source in self.by_peer(self.dense)
            }
            return {source: one.getsockname() for source, one in self.servers.items()}
        self.gather_into_huge_pages()
        return None

    def connect(self, offers: list[Any]) -> None:
        self.rooms = self.by_peer(self.dense)
        self.threads = ThreadPoolExecutor(len(self.rooms))
        self.sockets = {
            peer: socket.create_connection(offers[peer][self.rank])
            if self.is_source
            else self.servers[peer].accept()[0]
            for peer in self.rooms
        }
        for one in self.sockets.values():  # As Shardwire's own sockets within a host.
            one.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")

    def send(self) -> None:
        list(self.threads.map(self._send_to, self.rooms))

    def receive(self) -> None:
        list(self.threads.map(self._receive_from, self.rooms))

    def _send_to(self, peer: int) -> None:
        taken, given = os.pipe()
        fcntl.fcntl(given, fcntl.F_SETPIPE_SZ, 1 << 20)
        for room in self.rooms[peer]:
            at, end = room.data_ptr(), room.data_ptr() + room.nbytes
            while at < end:
                in_pipe = _checked(_libc.vmsplice(given, _iovec(at, end - at), 1, 0))
                at += in_pipe
                while in_pipe:
                    in_pipe -= os.splice(taken, self.sockets[peer].fileno(), in_pipe)
        os.close(taken)
        os.close(given)

    def _receive_from(self, peer: int) -> None:
        for room in self.rooms[peer]:
            landing = (ctypes.c_char * room.nbytes).from_address(room.data_ptr())
            self.sockets[peer].recv_into(landing, 0, socket.MSG_WAITALL)
