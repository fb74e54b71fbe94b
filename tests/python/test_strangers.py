"""Strangers at every socket that a mesh of the test's own listens on, while a transfer runs."""

import contextlib
import hmac
import os
import resource
import socket
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
from harness import wait_until
from scripts import run_script

import shardwire as sw

GREETING, REFUSAL = 44, b"\1" + bytes(40)
WELCOMES = [b"\0", b"\5"]  # With no TLS to follow, and with it.


class Owner(sw.Actor):
    def __init__(self):
        self.buffer = sw.Buffer(np.arange(1 << 18))

    @sw.endpoint
    def describe(self):
        return self.buffer.handle, [os.getpid(), os.getppid()]

    @sw.endpoint
    def limit_descriptors(self, count):
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))

    @sw.endpoint
    def open_files(self, count):
        with contextlib.ExitStack() as files:
            return len([files.enter_context(open(os.devnull)) for _ in range(count)])


def listeners_of(pid):
    own = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(link))
    for table in ["tcp", "tcp6", "unix"]:
        for row in map(str.split, Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]):
            if table == "unix" and row[3] == "00010000" and f"socket:[{row[6]}]" in own:
                yield socket.AF_UNIX, "\0" + row[7][1:]
            elif table != "unix" and row[3] == "0A" and f"socket:[{row[9]}]" in own:
                assert row[1].startswith("0100007F:"), "a local mesh listens on loopback alone"
                yield socket.AF_INET, ("127.0.0.1", int(row[1].split(":")[1], 16))


def peak_bytes(pid):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


@contextlib.contextmanager
def reading_all_the_while(handle):
    results, ending = [], threading.Event()

    def read():
        while not ending.is_set():
            out = np.zeros(1 << 18, np.int64)
            handle.read_into(out, timeout=15).get()
            results.append(out[-1] == (1 << 18) - 1)

    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield
        so_far = len(results)
        wait_until(lambda: len(results) > so_far + 1)
    finally:
        ending.set()
        thread.join()
    assert all(results)


@pytest.fixture
def owner():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(before[1], 16384), before[1]))
    with sw.spawn_procs({"n": 1}, env={"SHARDWIRE_ENCRYPT": "off"}) as procs:
        yield procs.spawn("owner", Owner)
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.fixture(params=["shm", "tcp"])
def doors(owner, request):
    """Of a rank and its keeper. Afterwards they must work, and be about as large as before."""
    handle, pids = owner.describe.call_one().get()
    with sw.spawn_procs({"n": 1}, env={"SHARDWIRE_TRANSPORT": request.param}) as procs:
        reader = procs.spawn("reader", Reader, handle)
        before = [(peak_bytes(pid), descriptors(pid)) for pid in pids]
        found = [door for pid in pids for door in listeners_of(pid)]
        assert len(found) >= 3
        yield found
        reader.finish.call_one().get()
        for pid, (peak, files) in zip(pids, before, strict=True):
            assert peak_bytes(pid) < peak + (16 << 20)
            wait_until(lambda pid=pid, files=files: descriptors(pid) < files + 20)
    assert owner.describe.call_one().get()[0] == handle


class Reader(sw.Actor):
    def __init__(self, handle):
        self.stack = contextlib.ExitStack()
        self.stack.enter_context(reading_all_the_while(handle))

    @sw.endpoint
    def finish(self):
        self.stack.close()


def connect(door):
    connection = socket.socket(door[0])
    connection.connect(door[1])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 30, 0))
    return connection


def greeted(door):
    connection = connect(door)
    return connection, connection.recv(GREETING, socket.MSG_WAITALL)


def request(greeting, token, purpose="link"):
    """It asks for no TLS, which the owner of these tests does not demand either."""
    body = purpose.encode().ljust(16, b"\0") + struct.pack("<QQQQB", 1, 0, 1, 0, 0) + os.urandom(15)
    return body + hmac.digest(token.encode(), b"dial" + greeting + body, "sha256")


def all_that_follows(connection, sent):
    """Up to the hang-up. A descriptor would fail the test."""
    heard = b""
    with connection, contextlib.suppress(ConnectionError):
        connection.sendall(sent)
        while (message := socket.recv_fds(connection, 4096, 1))[0]:
            assert not message[1]
            heard += message[0]
    return heard


def test_garbage_and_huge_lengths_get_a_refusal_at_most(doors):
    for door in doors:
        for garbage in [os.urandom(96), os.urandom(1 << 20), b"\xff" * 96, b"GET /\r\n" * 20]:
            assert all_that_follows(greeted(door)[0], garbage) in (REFUSAL, b"")


def test_a_wrong_or_replayed_token_is_refused(doors, session_token):
    for door in doors:
        connection, greeting = greeted(door)
        assert all_that_follows(connection, request(greeting, "another")) == REFUSAL
        connection, greeting = greeted(door)
        with connection:
            connection.sendall(recorded := request(greeting, session_token))
            assert connection.recv(1) in WELCOMES, "these very bytes were welcome once"
        assert all_that_follows(greeted(door)[0], recorded) == REFUSAL


@pytest.mark.parametrize("purpose", ["tcp", "link"])
def test_a_huge_length_from_a_member_ends_only_its_connection(doors, session_token, purpose):
    verdicts = []
    for door in doors:
        connection, greeting = greeted(door)
        connection.sendall(request(greeting, session_token, purpose))
        verdicts.append(connection.recv(41, socket.MSG_WAITALL)[0])
        assert len(all_that_follows(connection, b"\0" + b"\xff" * 8)) < 100
    assert verdicts[:2] == [0, 0], "the rank serves it, if the keeper does not"


def test_a_thousand_silent_connections_lock_nobody_out(doors, owner):
    handle, pids = owner.describe.call_one().get()
    with contextlib.ExitStack() as silent:
        for door in doors:
            for _ in range(1000):
                silent.enter_context(greeted(door)[0])
        assert all(descriptors(pid) < 600 for pid in pids)
        newcomer = f"""
            out = np.zeros(4, np.int64)
            sw.Handle.from_bytes({handle.to_bytes()})[:4].read_into(out, timeout=15).get()
            print(out)"""
        assert run_script(newcomer) == "[0 1 2 3]\n"


def test_silent_connections_leave_a_process_some_of_its_few_descriptors(owner):
    owner.limit_descriptors.call_one(256).get()
    door = next(listeners_of(owner.describe.call_one().get()[1][0]))
    with contextlib.ExitStack() as silent:
        for _ in range(300):
            silent.enter_context(connection := connect(door))
        connection.settimeout(10)
        assert connection.recv(8) == b"SHRDWIRE"
        assert owner.open_files.call_one(50).get() == 50


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_member_that_had_to_make_room_dials_again():
    """A relay of the test's own ends the first dial after the greeting, as a crowded owner does."""
    script = """
        import socket, threading
        import numpy as np

        def copy(source, target):
            while data := source.recv(65536):
                target.sendall(data)

        def relay(door, owner):
            with door.accept()[0] as first, socket.create_connection(owner) as inner:
                first.sendall(inner.recv(44, socket.MSG_WAITALL))
                first.recv(1)
            while True:
                ends = door.accept()[0], socket.create_connection(owner)
                for pair in ends, ends[::-1]:
                    threading.Thread(target=copy, args=pair, daemon=True).start()

        class Reader(sw.Actor):
            @sw.endpoint
            def read(self, handle):
                handle.read_into(out := np.zeros(4)).get()
                return out.sum()

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        door = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=relay, args=(door, ("127.0.0.1", port)), daemon=True).start()
        sw.init(listen=f"127.0.0.1:{port}", advertise=f"127.0.0.1:{door.getsockname()[1]}")
        buffer = sw.Buffer(np.ones(4))
        settings = {"LISTEN": "127.0.0.1:0", "ADVERTISE": "", "TRANSPORT": "tcp"}
        env = {f"SHARDWIRE_{key}": value for key, value in settings.items()}
        with sw.spawn_procs({"n": 1}, env=env) as procs:
            print(procs.spawn("reader", Reader).read.call_one(buffer.handle).get())
        """
    assert run_script(script) == "4.0\n"


def test_another_user_gets_no_descriptor_even_with_the_token(owner, session_token):
    _, (pid, _) = owner.describe.call_one().get()
    (door,) = [one for one in listeners_of(pid) if one[0] == socket.AF_UNIX]
    script = f"""
        from test_strangers import *
        import array  # recv_fds needs it, and the other user may be unable to read Python's folder.
        os.setuid(int(os.environ["AS_USER"]))
        connection, greeting = greeted({(int(door[0]), door[1])})
        connection.sendall(request(greeting, {session_token!r}, "shm"))
        connection.recv(41, socket.MSG_WAITALL)
        connection.shutdown(socket.SHUT_WR)
        files = []
        while (message := socket.recv_fds(connection, 4096, 1))[0]:
            files += message[1]
        print(bool(files), os.access("/proc/{pid}/mem", os.R_OK))"""
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[1] / "cli")])
    assert run_script(script, AS_USER="0", PYTHONPATH=paths) == "True True\n"
    assert run_script(script, AS_USER="65534", PYTHONPATH=paths) == "False False\n"


def test_a_peer_of_another_wire_version_is_named_with_both():
    def greet(server):
        with contextlib.suppress(OSError):
            while True:
                with server.accept()[0] as connection:
                    connection.sendall(b"SHRDWIRE" + struct.pack("<I", 99) + bytes(32))

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=greet, args=[server], daemon=True).start()
        source = sw.PublisherHandle.named(f"127.0.0.1:{server.getsockname()[1]}", "trainer")
        with pytest.raises(sw.Error, match=r"wire version 99 and this process \d+"):
            sw.Subscriber([source], {"w": np.zeros(1)}).pull(timeout=5).get()
        server.shutdown(socket.SHUT_RDWR)
