"""A party that freezes, floods or runs out of something harms only its own operations."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT
from processes import state_of
from scripts import run_script

import shardwire as sw

MIB = 1 << 20


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def status_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {
        name: rest.split()[0] for name, rest in (x.split(":", 1) for x in lines) if rest.split()
    }


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: state_of(pid) == "T")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def pids_of(procs):
    return [one["pid"] for one in procs.states()]


def memory_files_of(pid):
    return [one for one in Path(f"/proc/{pid}/fd").iterdir() if "memfd" in os.path.realpath(one)]


class Worker(sw.Actor):
    @sw.endpoint
    def size_of(self, batch):
        return len(batch)

    @sw.endpoint
    def send(self, to, size):
        self.sent = to.size_of.call_one(np.ones(size, np.uint8))

    @sw.endpoint
    def put(self, store, size):
        self.sent = store.put("own", np.ones(size, np.uint8), timeout=3)

    @sw.endpoint
    def finish(self):
        return self.sent.get()

    @sw.endpoint
    def wait_for(self, file):
        wait_until(file.exists)

    @sw.endpoint
    def write(self, size):
        sys.stdout.write(("x" * 99 + "\n") * (size // 100))
        sys.stdout.flush()

    @sw.endpoint
    def start_child(self):
        return subprocess.Popen(["sleep", "600"]).pid


def test_a_caller_that_freezes_with_its_tensor_unread_holds_up_no_other_caller():
    with sw.spawn_procs({"n": 2}) as procs:
        workers = procs.spawn("w", Worker)
        server, client = workers.slice(n=0), workers.slice(n=1)
        server_pid, client_pid = pids_of(procs)
        client.send.call_one(server, 1).get()
        client.finish.call_one().get()
        with contextlib.ExitStack() as later:
            with frozen(server_pid):
                client.send.call_one(server, 32 * MIB).get()
                client.size_of.call_one("the call has left by now").get()
                later.enter_context(frozen(client_pid))
            for _ in range(100):
                assert server.size_of.call_one("abc").get(20) == 3
        assert client.finish.call_one().get(60) == 32 * MIB


def test_tensors_for_a_busy_actor_count_toward_its_queue(procs, spawn, tmp_path):
    worker = spawn(Worker, on=procs.slice(dp=0, tp=0))
    busy = worker.wait_for.call_one(tmp_path / "gate")
    batch = np.ones(8 * MIB, np.uint8)
    sent = [worker.size_of.call_one(batch) for _ in range(12)]
    with pytest.raises(sw.LimitError, match="call_queue"):
        sent[-1].get(20)
    (tmp_path / "gate").touch()
    busy.get()
    assert [one.get() for one in sent[:7]] == [batch.size] * 7
    assert worker.size_of.call_one(batch).get() == batch.size


def test_calls_go_on_while_the_keeper_is_frozen_or_its_log_takes_nothing(tmp_path):
    os.mkfifo(tmp_path / "rank-0.log")
    script = f"""
        sys.path.append("{ROOT}/tests/cli")
        from test_faults import Worker, frozen, pids_of, status_of
        sw.init(frozen_after=1, connect_timeout=3)
        unread = os.open("{tmp_path}/rank-0.log", os.O_RDWR | os.O_NONBLOCK)
        sys.stdout = open(os.devnull, "w")
        def keep_calling(worker):
            for _ in range(25):
                time.sleep(0.1)
                assert worker.size_of.call_one("abc").get(20) == 3
        with sw.spawn_procs({{"n": 2}}, log_dir="{tmp_path}") as procs:
            workers = procs.spawn("w", Worker)
            workers.slice(n=0).write.call_one(100_000)
            keep_calling(workers.slice(n=1))
            assert [one["state"] for one in procs.states()] == ["running"] * 2
            with frozen(int(status_of(pids_of(procs)[0])["PPid"])):
                keep_calling(workers.slice(n=1))
    """
    run_script(script)


def test_a_killed_keeper_leaves_neither_ranks_nor_their_children():
    with sw.spawn_procs({"n": 2}) as procs:
        everyone = pids_of(procs) + list(procs.spawn("w", Worker).start_child.call().get())
        os.kill(int(status_of(everyone[0])["PPid"]), signal.SIGKILL)
        wait_until(lambda: all(state_of(pid) == "Z" for pid in everyone))


def test_a_writer_that_freezes_in_a_put_does_not_keep_the_volume_full():
    size = 200 * MIB
    with sw.spawn_procs({"n": 2}, env={"SHARDWIRE_MAX_HOLD": "1"}) as procs:
        store = sw.Store.create(procs.slice(n=slice(0, 1)), capacity="300 MiB")
        writer, pid = procs.slice(n=1).spawn("w", Worker), pids_of(procs)[1]
        writer.put.call_one(store, size)
        wait_until(lambda: int(status_of(pid)["RssShmem"]) > 4096)
        with frozen(pid):
            time.sleep(4)  # The put has then timed out, unless it had just ended.
            store.delete("own").get()
            store.put("other", np.full(size, 7, np.uint8), timeout=30).get()
        assert (np.asarray(store.get("other").get()) == 7).all()


def test_a_volume_counts_what_small_values_really_take(procs):
    store = sw.Store.create(procs.slice(dp=0, tp=slice(0, 1)), "1 MiB", "small")
    with pytest.raises(sw.LimitError, match="state dict"):
        for batch in range(5):
            store.put_batch({f"{batch}/{i}": np.ones(1) for i in range(1000)}).get()


def test_a_volume_keeps_little_more_than_its_capacity_as_sizes_change():
    with sw.spawn_procs({"n": 1}) as procs:
        store = sw.Store.create(procs, "256 MiB")
        source = np.ones(200 * MIB, np.uint8)
        # This leaves one small value in each of two large segments. A size of 0 deletes.
        steps = ("a", 100), ("b", 110), ("a", 0), ("x", 1), ("a", 99), ("b", 0), ("y", 1), ("a", 0)
        for key, size in (*steps, ("c", 200)):
            (store.put(key, source[: size * MIB]) if size else store.delete(key)).get()
        held = sum(one.stat().st_blocks * 512 for one in memory_files_of(pids_of(procs)[0]))
        assert held <= 256 * MIB * 1.25
        assert all(np.asarray(one).all() for one in store.get_batch(["x", "y", "c"]).get())


def test_overwrites_beside_small_keys_that_stay_take_no_more_segments():
    with sw.spawn_procs({"n": 1}) as procs:
        store, counts = sw.Store.create(procs, "256 MiB"), []
        model = np.ones(100 * MIB, np.uint8)
        store.put("model", model).get()
        for step in range(12):
            store.put("model", model).get()
            store.put(f"reward/{step}", np.ones(1)).get()
            counts.append(len(memory_files_of(pids_of(procs)[0])))
        assert max(counts[3:]) <= counts[2] + 1


def test_a_keeper_ends_only_when_a_slow_log_has_the_last_line(tmp_path):
    os.mkfifo(tmp_path / "rank-0.log")
    with open(os.open(tmp_path / "rank-0.log", os.O_RDONLY | os.O_NONBLOCK), "rb") as log:
        with sw.spawn_procs({"n": 1}, log_dir=tmp_path) as procs, ThreadPoolExecutor() as pool:
            procs.spawn("w", Worker).write.call_one(200_000).get()
            os.set_blocking(log.fileno(), True)
            read = pool.submit(lambda: time.sleep(1) or log.read())
            procs.stop()
        assert len(read.result()) == 200_000


def test_a_lack_of_threads_is_an_error_at_every_step():
    """Huge stacks under a limit on the address space stand in for a limit on threads."""
    script = """
        import ctypes, resource
        stack = 4 << 30
        def job(threads):
            libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
            libc.pthread_attr_init(attributes)
            libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(stack))
            libc.pthread_setattr_default_np(attributes)
            mapped = int(open("/proc/self/statm").read().split()[0]) * 4096
            limit = mapped + int((threads + 0.9) * stack)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
            target = np.zeros(1 << 20, np.float16)
            try:
                publisher = sw.Publisher({"w": np.ones(1 << 20, np.float32)}, snapshot=True)
                publisher.publish(1)
                sw.Subscriber([publisher.handle], {"w": target}).pull(timeout=20).get()
                print("right" if target.all() else "wrong", flush=True)
            except (sw.LimitError, RuntimeError):
                print("refused", flush=True)
        for threads in [*range(16), 100]:
            if os.fork() == 0:
                signal.alarm(30)
                job(threads)
                sys.exit()
            assert os.wait()[1] == 0, threads
    """
    outcomes = run_script(script, OPENBLAS_NUM_THREADS="1", SHARDWIRE_LOG_LEVEL="off").split()
    assert (outcomes[0], outcomes[-1], set(outcomes)) == ("refused", "right", {"refused", "right"})
