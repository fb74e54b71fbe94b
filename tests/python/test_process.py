"""The package as a guest in a process: imports, signals, the GIL, forks and exit."""

import pickle
import re
import subprocess
import sys
import textwrap
import weakref

import numpy as np
import pytest
from harness import BIN, wait_until
from scripts import run_script

import shardwire as sw

OWNER = """
class Owner(sw.Actor):
    @sw.endpoint
    def open(self, size):
        self.weights = np.full(size, 3, np.uint8)
        self.buffer = sw.Buffer(self.weights, writable=True)
        self.publisher = sw.Publisher({"w": self.weights}, snapshot=False)
        self.publisher.publish(1)
        return self.buffer.handle, self.publisher.handle

    @sw.endpoint
    def hold_the_gil(self, marker):
        import ctypes
        library = ctypes.PyDLL(None)
        library.mkdir(marker.encode(), 0o700)
        library.sleep(1000)

procs = sw.spawn_procs({"n": 1})
owner = procs.spawn("owner", Owner)
handle, source = owner.open.call_one(1 << 24).get()
pid = procs.states()[0]["pid"]
out = np.zeros(1 << 24, np.uint8)
handle[:1].read_into(out[:1]).get()

def fails(error, work):
    try:
        work()
    except error as failure:
        return str(failure)
    raise AssertionError(f"no {error}")
"""


def with_owner(text, **variables):
    return run_script(OWNER + textwrap.dedent(text), **variables)


def test_importing_neither_imports_nor_links_torch():
    script = "import shardwire, sys; print({'torch', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
    listing = subprocess.check_output(["ldd", sw._core.__file__], text=True)
    # Names only: the rest of a line has a random address, which may well spell "c10".
    libraries = [line.split()[0] for line in listing.splitlines()]
    assert "libc.so.6" in libraries
    assert not [name for name in libraries if re.search("torch|c10|cuda|ibverbs", name)]


def test_settings():
    assert "done" in run_script("""
        for bad, words in [({"timeuot": 1}, "timeout"), ({"transport": "udp"}, "tcp")]:
            try:
                sw.init(**bad)
            except ValueError as failure:
                assert words in str(failure), failure
            else:
                raise AssertionError(f"{bad} was accepted")
        sw.init(listen="127.0.0.2", timeout=1.5, gpu_ipc=False)
        sw.init(listen="127.0.0.2")
        assert "127.0.0.2" in repr(sw.Buffer(b"x").handle)
        try:
            sw.init(token="another")
        except ValueError as failure:
            print("done", failure)
    """)


def test_a_wrong_token_names_the_setting():
    with sw.Buffer(b"x") as buffer:
        text = run_script(f"""
            sw.init(token="another one")
            try:
                sw.Handle.from_bytes({buffer.handle.to_bytes()!r}).read_into(bytearray(1)).get()
            except sw.AuthError as failure:
                print(failure)
        """)
    assert "SHARDWIRE_TOKEN" in text


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_an_owner_that_holds_the_gil_still_serves_reads_and_leases(transport, tmp_path):
    with_owner(
        f"""
        owner.hold_the_gil.call_one("{tmp_path}/held")
        while not os.path.exists("{tmp_path}/held"):
            time.sleep(0.01)
        handle.read_into(out).get(20)
        narrow = np.zeros(1 << 24, np.uint8)
        assert sw.Subscriber([source], {{"w": narrow}}).pull().get(20) == 1
        assert out.min() == narrow.min() == 3
        """,
        SHARDWIRE_TRANSPORT=transport,
    )


@pytest.mark.parametrize(
    "wait",
    [
        "fails(sw.DeadlineError, lambda: pending.get(0.2))",
        "threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start();"
        "fails(KeyboardInterrupt, pending.get)",
        "import asyncio; fails(TimeoutError, lambda: asyncio.run(asyncio.wait_for(pending, 0.2)))",
    ],
    ids=["timeout", "ctrl-c", "await"],
)
@pytest.mark.parametrize("start", ["handle.read_into(out)", "subscriber.pull()"])
def test_giving_up_cancels_and_leaves_memory_quiet(start, wait):
    with_owner(
        f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        subscriber = sw.Subscriber([source], {{"w": out}})
        os.kill(pid, signal.SIGSTOP)
        while open(f"/proc/{{pid}}/stat").read().split()[2] != "T":
            time.sleep(0.01)
        pending = {start}
        {wait}
        assert pending.done()
        out[:] = 0
        os.kill(pid, signal.SIGCONT)
        other = np.zeros_like(out)
        handle.read_into(other).get()
        assert other.min() == 3 and out.max() == 0 and subscriber.version is None
        """,
        SHARDWIRE_TRANSPORT="tcp",
    )


def test_dropping_a_future_cancels_nothing():
    with_owner("""
        handle.read_into(out)
        narrow = np.zeros_like(out)
        confirmed = threading.Event()  # The owner is needed until then, after the last byte.
        sw.Subscriber([source], {"w": narrow}, hook=lambda _: confirmed.set()).pull()
        gc.collect()
        while out.min() != 3 or not confirmed.is_set():
            time.sleep(0.01)
        assert narrow.min() == 3
    """)


def test_exit_cancels_a_dropped_pull_that_waits_for_its_hook():
    with_owner("""
        entered = threading.Event()
        def hook(version):
            entered.set()
            time.sleep(0.5)
        sw.Subscriber([source], {"w": out}, hook=hook).pull()
        entered.wait()
    """)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_exit_is_clean_with_transfers_in_flight(transport):
    text = with_owner(
        """
        def keep_reading():
            while True:
                try:
                    handle.read_into(np.empty_like(out)).get()
                except sw.Error:
                    time.sleep(0.001)
        for _ in range(3):
            threading.Thread(target=keep_reading, daemon=True).start()
        mine = sw.Buffer(out, writable=True)
        waiting = sw.Subscriber([source], {"w": np.empty_like(out)}, hook=print).pull(5)
        pending = [handle.read_into(np.empty_like(out)) for _ in range(20)]
        pending.append(handle.write_from(out))
        print(pid)
        """,
        SHARDWIRE_TRANSPORT=transport,
    )
    with pytest.raises(FileNotFoundError):
        open(f"/proc/{int(text)}/environ").close()


def test_a_forked_child_harms_nothing_and_gets_a_clear_error():
    with_owner("""
        shared = sw.empty(1000, "uint8")
        shared[:] = 9
        buffer = sw.Buffer(shared)
        publisher = sw.Publisher({"w": shared}, snapshot=False)
        subscriber = sw.Subscriber([source], {"w": out})
        pending, own = subscriber.pull(), buffer.handle
        if (child := os.fork()) == 0:
            for use in [buffer.drop, lambda: publisher.publish(1), subscriber.pull, pending.get,
                        procs.stop, lambda: owner.open.call_one(1)]:
                assert "forked" in fails(sw.Error, use)
            del buffer, publisher, subscriber, shared
            gc.collect()
            fresh = [sw.empty(1000, "uint8") for _ in range(4)]
            for one in fresh:
                own.read_into(one).get()
                assert one.min() == 9
                one[:] = 0
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        later = sw.empty(1000, "uint8")
        later[:] = 1
        if (child := os.fork()) == 0:
            sw.empty(1000, "uint8")[:] = 2
            os._exit(0)
        os.waitpid(child, 0)
        after = sw.empty(1000, "uint8")
        assert after.max() == 0 and shared.min() == 9 and pending.get() == 1
        own.read_into(later).get()
        assert owner.open.call_one(1).get()
    """)


def test_memory_that_a_child_inherited_is_not_used_again():
    run_script("""
        kept, inherited = sw.empty(64, "uint8"), sw.empty(1000, "uint8")
        go, signal_to_go = os.pipe()
        if os.fork() == 0:
            os.read(go, 1)
            inherited[:] = 5
            os._exit(0)
        del inherited
        fresh = sw.empty(1000, "uint8")
        fresh[:] = 9
        os.write(signal_to_go, b"!")
        os.wait()
        assert fresh.min() == 9
    """)


def test_a_forked_child_does_not_hide_its_parents_death():
    script = """
import os, sys, time, shardwire as sw
buffer = sw.Buffer(b"x")
print(buffer.handle.to_bytes().hex(), flush=True)
input()
os._exit(0) if os.fork() else input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        ["env", "SHARDWIRE_TRANSPORT=tcp", sys.executable, "-c", script], **pipes
    ) as owner:
        handle = sw.Handle.from_bytes(bytes.fromhex(owner.stdout.readline()))
        handle.read_into(bytearray(1)).get()
        print(file=owner.stdin, flush=True)
        owner.wait()
        with pytest.raises((sw.PeerLostError, sw.StaleHandleError)):
            handle.read_into(bytearray(1)).get(10)
        print(file=owner.stdin, flush=True)


def test_a_forked_child_does_not_keep_a_dead_writers_hold():
    writer = """
import os, pickle, sys, shardwire as sw
pickle.load(sys.stdin.buffer).write_from(bytes(8)).get()
os._exit(0) if os.fork() else sys.stdin.read()
"""
    tensor = np.ones(8, np.uint8)
    buffer, alive = sw.Buffer(tensor, writable=True), weakref.ref(tensor)
    del tensor
    with subprocess.Popen([sys.executable, "-c", writer], stdin=subprocess.PIPE) as process:
        pickle.dump(buffer.handle, process.stdin)
        process.stdin.flush()
        assert process.wait() == 0 and not alive().any()
        buffer.drop()
        wait_until(lambda: alive() is None)


def test_having_no_descriptor_left_is_not_blamed_on_the_peer():
    run_script("""
        import resource
        class Owner(sw.Actor):
            @sw.endpoint
            def open(self):
                self.buffer = sw.Buffer(b"x")
                return self.buffer.handle
        with sw.spawn_procs({"n": 1}) as procs:
            handle, out = procs.spawn("owner", Owner).open.call_one().get(), bytearray(1)
            usual = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
            failure = None
            try:
                handle.read_into(out).get()
            except sw.Error as error:
                failure = str(error)
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)
            assert "ulimit -n" in failure, failure
            handle.read_into(out).get()
            assert out == b"x"
    """)


def test_data_loader_workers():
    with_owner("""
        import torch
        buffer = sw.Buffer(torch.ones(4))
        subscriber = sw.Subscriber([source], {"w": out})
        for batch in torch.utils.data.DataLoader(range(8), num_workers=2):
            assert subscriber.pull().get() == 1
        buffer.handle.read_into(torch.empty(4)).get()
    """)


SCANNED = """
block = np.zeros(1 << 20, np.uint8)
def counted(key):
    return sw.metrics()["transfers"][key]
"""


def test_a_scanner_makes_tensors_share_a_registration_while_python_is_busy():
    run_script(
        SCANNED
        + """
def spin():
    while True:
        pass
threading.Thread(target=spin, daemon=True).start()
sw.set_scanner(lambda: [sw.Segment(block.ctypes.data, block.nbytes)], release_count=lambda: 0)
for start in range(0, 2000, 100):
    sw.Buffer(block[start : start + 50]).drop()
assert (counted("registrations"), counted("scans")) == (1, 1)
sw.release_idle_registrations()
sw.set_scanner(None)
assert counted("registered_bytes") == 0
"""
    )


@pytest.mark.parametrize(
    "scan, words",
    [
        ("lambda: 1 / 0", "ZeroDivisionError"),
        ("lambda: sw.Buffer(block[900:]) and []", "within 5 s"),
    ],
)
def test_a_scanner_that_fails_or_waits_for_shardwire_costs_only_a_warning(scan, words):
    script = f"import numpy as np, shardwire as sw\n{SCANNED}\nsw.set_scanner({scan})\n"
    script += "sw.Buffer(block[:9]).handle"
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 0 and words in result.stderr


def test_gpu_memory_and_the_torch_scanner_on_the_drivers_double():
    """PyTorch cannot run on the double, so its snapshot is a stand-in with the documented keys."""
    run_script(
        """
        import torch
        memory = sw._core.Tensor.allocate("int32", [1 << 19], 0)
        segment = {"address": memory.place[0], "total_size": 2 << 20, "device": 0, "stream": 0}
        torch.cuda.memory._snapshot = lambda: {"segments": [segment | {"is_expandable": False}]}
        sw.set_scanner(sw.torch_segments)
        on_gpu, values = memory.lend(), np.arange(1 << 19, dtype=np.int32)
        with sw.Buffer(values) as source:
            source.handle.read_into(on_gpu).get()
        first = sw.metrics()["transfers"]["registrations"]
        for _ in range(3):
            sw.Buffer(on_gpu).drop()
        figures = sw.metrics()["transfers"]
        assert figures["scans"] >= 3 and figures["registrations"] <= first + 1, figures

        class Reader(sw.Actor):
            @sw.endpoint
            def pull(self, source):
                out = np.zeros(1 << 19, np.int32)
                sw.Subscriber([source], {"w": out}).pull().get()
                return out

        with sw.spawn_procs({"n": 1}) as procs, sw.Publisher({"w": on_gpu}, snapshot=True) as made:
            made.publish(1)
            assert np.array_equal(procs.spawn("r", Reader).pull.call_one(made.handle).get(), values)
        """,
        LD_LIBRARY_PATH=str(BIN.parent / "tests" / "fake_cuda"),
    )


def test_ctrl_c_ends_a_wait_for_requests_as_a_reshard_has_it():
    run_script(
        """
        import signal, threading
        box = sw._core.Mailbox.open()
        main = threading.get_ident()
        threading.Timer(0.2, signal.pthread_kill, [main, signal.SIGINT]).start()
        closer = threading.Timer(10, box.close)
        closer.start()
        try:
            box.take()
        except KeyboardInterrupt:
            assert not box.is_closed
        else:
            sys.exit("it was not interrupted")
        closer.cancel()
        """
    )


def test_a_buffer_is_made_while_another_thread_is_still_importing_torch():
    run_script(
        """
        import types
        sys.modules["torch"] = types.ModuleType("torch")
        assert sw.Buffer(bytearray(8)).handle.shape == (8,)
        """
    )
