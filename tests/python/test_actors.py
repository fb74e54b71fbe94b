import asyncio
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import RANK, run, run_json, wait_until
from scripts import run_script

import shardwire as sw


@dataclass
class Batch:
    tokens: object
    note: str = ""


class Probe(sw.Actor):
    def __init__(self, base=0, *, scale=1, bad_rank=None):
        if sw.current_rank() == bad_rank:
            raise OSError("no checkpoint here")
        self.value = base + scale * sw.current_rank()
        self.notes = []

    @sw.endpoint
    def get(self):
        return self.value

    @sw.endpoint
    def run(self, function, *args):
        return function(self, *args)

    @sw.endpoint
    def echo(self, value, times=1):
        return value if times == 1 else [value] * times

    @sw.endpoint
    def note(self, value):
        self.notes.append(value)
        return self.notes

    @sw.endpoint
    def divide(self):
        return 6 / (sw.current_rank() % 2)


class Waiter(sw.Actor):
    def __init__(self):
        self.opened = asyncio.Event()
        self.order = []

    @sw.endpoint
    async def wait(self):
        self.order.append("wait")
        await self.opened.wait()
        return self.order

    @sw.endpoint
    def open(self):
        self.order.append("open")
        self.opened.set()

    @sw.endpoint
    async def ask(self, others):
        return (
            sw.current_rank(),
            await others.get.call(),
            [one async for one in others.get.stream()],
        )

    @sw.endpoint
    async def fail(self):
        await asyncio.sleep(0)
        raise SystemExit(3)


def test_calls_reach_a_mesh_or_a_slice(spawn):
    probes = spawn(Probe, 100, scale=2)
    assert probes.get.call().get() == [100, 102, 104, 106]
    assert probes.slice(dp=1, tp=0).get.call_one().get() == 104
    assert probes.slice(tp=slice(1, None)).get.call().get() == [102, 106]
    assert probes.flatten("all").split("all", {"a": 1, "b": 4}).rename("b", "c").shape["c"] == 4
    assert {probes.get.choose().get() for _ in range(8)} == {100, 102, 104, 106}
    assert sorted(probes.get.stream()) == [100, 102, 104, 106]
    where = probes.run.call(lambda _: (sw.context().coordinates, os.environ["RANK"])).get()
    assert where[2] == ({"dp": 1, "tp": 0}, "2") and len(probes) == 4


def test_messages_keep_their_order_however_they_travel(spawn):
    probes = spawn(Probe)
    for number in range(20):
        send = [probes.note.broadcast, probes.slice(dp=0).note.call][number % 2]
        send(np.full(1 << 17 if number % 3 == 0 else 1, number))
    firsts = probes.slice(dp=0).run.call(lambda self: [int(one[-1]) for one in self.notes]).get()
    assert firsts == [list(range(20))] * 2


def test_an_exception_arrives_with_its_traceback_and_rank(spawn):
    probes = spawn(Probe)
    with pytest.raises(sw.ActorError, match=r"rank 2 .*ZeroDivisionError") as caught:
        probes.slice(dp=1, tp=0).divide.call_one().get()
    assert caught.value.rank == 2 and isinstance(caught.value.exception, ZeroDivisionError)
    assert "return 6 / (sw.current_rank() % 2)" in caught.value.traceback
    with pytest.raises(sw.ActorError) as caught:
        probes.divide.call().get()
    assert caught.value.results == [None, 6, None, 6]
    assert {index: one.rank for index, one in caught.value.errors.items()} == {0: 0, 2: 2}
    arrived = []
    with pytest.raises(sw.ActorError):
        for one in probes.divide.stream():
            arrived.append(one)
    assert arrived == [6, 6]
    with pytest.raises(sw.ActorError, match="pickle"):
        probes.run.choose(lambda _: (one for one in [1])).get()


def test_a_failed_constructor_leaves_no_actor(procs):
    with pytest.raises(sw.ActorError, match="(?s)rank 3.*no checkpoint here.*in __init__"):
        procs.spawn("half", Probe, bad_rank=3)
    with pytest.raises(sw.NotFoundError):
        procs.actors("half")
    with pytest.raises(TypeError, match="sw.Actor"):
        procs.spawn("half", dict)


def test_mistakes_are_named(spawn):
    probes = spawn(Probe)
    with pytest.raises(AttributeError, match="did you mean divide"):
        probes.divde.call()
    with pytest.raises(TypeError, match=r"divide\.call"):
        probes.divide()
    with pytest.raises(ValueError, match="needs one rank"):
        probes.get.call_one().get()
    with pytest.raises(ValueError, match="did you mean"):
        probes.slice(pd=0)
    with pytest.raises(sw.Error, match="no actor"):
        sw.current_rank()


def test_an_endpoint_may_have_the_name_of_a_method_of_the_mesh(procs):
    class Engine(sw.Actor):
        @sw.endpoint
        def stop(self):
            return "stopping"

        @sw.endpoint
        def shape(self):
            return 7

    engines = procs.spawn("engine", Engine).slice(dp=0, tp=0)
    assert (engines.stop.call_one().get(), engines.shape.call_one().get()) == ("stopping", 7)
    procs.actors("engine").stop()
    with pytest.raises(sw.NotFoundError):
        engines.shape.call_one().get()


def test_async_endpoints_let_others_run(procs, spawn):
    waiter = spawn(Waiter, on=procs.slice(dp=1, tp=1))
    waiting = waiter.wait.call_one()
    with pytest.raises(sw.DeadlineError):
        waiting.get(timeout=0.05)
    waiter.open.call_one()
    assert waiting.get() == ["wait", "open"]
    rank, in_order, as_they_came = waiter.ask.call_one(spawn(Probe)).get()
    assert (rank, in_order, sorted(as_they_came)) == (0, [0, 1, 2, 3], [0, 1, 2, 3])
    with pytest.raises(sw.ActorError, match="SystemExit"):
        waiter.fail.call_one().get()


def test_stop_waits_for_what_was_sent(procs):
    class Slow(sw.Actor):
        @sw.endpoint
        async def nap(self):
            await asyncio.sleep(0.2)
            return "rested"

    slow = procs.spawn("slow", Slow)
    pending = slow.nap.call()
    slow.stop()
    assert pending.get() == ["rested"] * 4


def moved_by(probe):
    return sum(
        probe.run.call_one(lambda _: sw.metrics()).get()["transfers"]["bytes_by_transport"].values()
    )


def test_large_tensors_travel_one_sided_and_as_values(procs, spawn):
    probe = spawn(Probe, on=procs.slice(dp=0, tp=1))
    before = moved_by(probe)
    tensor = torch.arange(10 << 20, dtype=torch.float32).reshape(1024, -1).t()
    array = np.asfortranarray(np.arange(1 << 20).reshape(1024, -1))
    expected = tensor.clone()
    pending = probe.echo.call_one(Batch({"a": tensor, "b": [array, array[::3]]}, "x" * (1 << 20)))
    tensor.zero_()
    batch = pending.get()
    assert torch.equal(batch.tokens["a"], expected) and len(batch.note) == 1 << 20
    assert all(map(np.array_equal, batch.tokens["b"], [array, array[::3]]))
    assert batch.tokens["b"][0].flags.writeable
    assert moved_by(probe) - before >= tensor.nbytes + array.nbytes
    count = probe.run.call_one
    wait_until(lambda: count(lambda _: sw.metrics()["transfers"]["buffers"]).get() == 0)


def test_a_large_result_does_not_wait_for_get(procs):
    probe = procs.slice(dp=0, tp=0).spawn("brief", Probe)
    pending = probe.run.call_one(lambda _: np.ones(1 << 20))
    wait_until(pending.done)
    procs.slice(dp=0, tp=0).respawn()
    assert pending.get().sum() == 1 << 20
    probe.stop()


@pytest.mark.parametrize("rows", [0, 3, 1 << 16])
def test_tensors_keep_their_kind(spawn, rows):
    sent = [
        torch.nn.Parameter(torch.randn(rows, 2)),
        torch.randn(rows, 3).to(torch.float8_e4m3fn),
        torch.randn(rows, 5, dtype=torch.bfloat16, requires_grad=True),
        torch.tensor(True),
        torch.ones(2, dtype=torch.complex128),
    ]
    for got in spawn(Probe).slice(dp=0).echo.call(sent).get():
        for old, new in zip(sent, got, strict=True):
            assert (type(new), new.dtype, new.requires_grad) == (
                type(old),
                old.dtype,
                old.requires_grad,
            )
            assert new.shape == old.shape and new.tolist() == old.tolist()


def test_a_dead_rank_fails_alone_and_comes_back_with_its_arguments(procs, spawn):
    probes = spawn(Probe, np.full(1 << 20, 5))
    os.kill(procs.states()[1]["pid"], signal.SIGKILL)
    with pytest.raises(sw.PeerLostError, match="SIGKILL") as caught:
        probes.run.call(lambda self: int(self.value[-1])).get()
    assert caught.value.results == [5, None, 7, 8] and caught.value.rank == 1
    procs.slice(dp=0, tp=1).respawn()
    assert probes.run.call(lambda self: int(self.value[-1])).get() == [5, 6, 7, 8]
    assert probes.run.call(lambda _: sw.context().generation).get()[1] == 1


def keeper_memory(procs):
    def field(pid, name):
        return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])

    return field(field(procs.states()[0]["pid"], "PPid"), "RssAnon") << 10


def test_a_host_keeps_one_copy_of_a_constructors_arguments_while_it_is_needed(procs):
    size = 32 << 20
    buffers, before = sw.metrics()["transfers"]["buffers"], keeper_memory(procs)
    for _ in range(3):
        with pytest.raises(sw.ActorError):
            procs.spawn("large", Probe, np.ones(size, np.uint8), bad_rank=1)
        probes = procs.spawn("large", Probe, np.ones(size, np.uint8))
        assert sw.metrics()["transfers"]["buffers"] == buffers
        assert size / 2 < keeper_memory(procs) - before < 2.5 * size
        probes.stop()


def test_a_respawn_needs_no_caller():
    with sw.spawn_procs({"n": 2}, name="orphans") as procs:
        script = """if True:
            import numpy as np, shardwire as sw
            class Holder(sw.Actor):
                def __init__(self, first, second):
                    first += 1
                    self.arrays = first, second
                @sw.endpoint
                def get(self):
                    return self.arrays
            sw.attach("orphans").spawn("holder", Holder, np.arange(1_200_001), np.ones(999))"""
        subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
        holders = procs.actors("holder")
        holders.slice(n=0).stop()
        for _ in range(2):
            procs.slice(n=1).respawn()
            first, second = holders.slice(n=1).get.call_one().get()
            assert np.array_equal(first, np.arange(1_200_001) + 1) and second.tolist() == [1] * 999


@pytest.mark.parametrize("dies_first", [True, False])
def test_a_large_result_is_freed_when_its_caller_is_lost(procs, spawn, tmp_path, dies_first):
    probe = spawn(Probe, on=procs.slice(dp=0, tp=0))
    watcher = spawn(Probe, on=procs.slice(dp=0, tp=0))
    script = f"""if True:
        import os, pickle, signal, sys, time
        def answer(_, caller=os.getpid()):
            os.kill(caller, signal.SIGSTOP)
            while not os.path.exists({str(tmp_path / "gate")!r}): time.sleep(0.01)
            return bytes(5 << 20)
        pickle.load(sys.stdin.buffer).run.call_one(answer).get()"""

    def buffers():
        return watcher.run.call_one(lambda _: sw.metrics()["transfers"]["buffers"]).get()

    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as caller:
        try:
            caller.stdin.write(pickle.dumps(probe))
            caller.stdin.close()
            assert os.WIFSTOPPED(os.waitpid(caller.pid, os.WUNTRACED)[1])
            if not dies_first:
                (tmp_path / "gate").touch()
                wait_until(lambda: buffers() == 1)
        finally:
            caller.kill()
    (tmp_path / "gate").touch()
    probe.get.call_one().get()
    wait_until(lambda: buffers() == 0)


def test_a_failed_broadcast_fails_the_next_call_once(spawn):
    probes, others = spawn(Probe), spawn(Probe)
    probes.divide.broadcast().get()
    probes.note.broadcast("still sent")
    assert others.get.call().get() == [0, 1, 2, 3]
    assert probes.slice(dp=0, tp=1).get.call_one().get() == 1
    with pytest.raises(sw.ActorError, match=r"broadcast of \S+divide.*ZeroDivision") as caught:
        probes.get.call().get()
    assert caught.value.results == [None, 1, None, 3] and list(caught.value.errors) == [0, 2]
    assert probes.note.call("next").get() == [["still sent", "next"]] * 4


def test_a_new_actor_does_not_inherit_a_failed_broadcast(procs):
    old = procs.spawn("again", Probe)
    old.divide.broadcast()
    old.stop()
    new = procs.spawn("again", Probe)
    assert new.get.call().get() == [0, 1, 2, 3]
    new.stop()


def test_a_result_that_cannot_be_unpickled_loses_no_other(spawn):
    class Unreadable:
        def __reduce__(self):
            return __import__, ("no_such_module",)

    with pytest.raises(sw.Error, match="no_such_module") as caught:
        spawn(Probe).run.call(lambda _: sw.current_rank() or Unreadable()).get()
    assert caught.value.results == [None, 1, 2, 3]


def test_output_goes_to_sys_stdout(spawn, capsys):
    spawn(Probe).slice(dp=1, tp=1).run.call_one(lambda _: print("héllo")).get()
    text = []
    wait_until(lambda: text.append(capsys.readouterr().out) or "[3] héllo\n" in "".join(text))


def test_a_rank_whose_endpoint_never_returns_still_stops():
    with sw.spawn_procs({"n": 1}) as procs:
        pending = procs.spawn("probe", Probe).run.call_one(lambda _: time.sleep(1000))
    with pytest.raises(sw.Error):
        pending.get(10)
    assert procs.states()[0]["state"] == "stopped"


def test_the_repl_and_top_see_python_actors():
    with sw.spawn_procs({"n": 2}, name="seen") as procs:
        procs.spawn("probe", Probe, 10)
        script = """actors
            call probe[n=1].get
            call_one probe[n=0].echo {"value": [1.5, "a"], "times": 2}
            call_one probe[n=0].echo 7
            new more python {"class": "test_actors:Probe", "arguments": {"base": 40}}
            call_one more[n=1].get
            call probe.divide"""
        result = run("repl", "seen", input=script)
        for words in [
            "probe: python:Probe on rank 0-1",
            "echo(value, times)",
            "1: 11",
            "\n7\n",
            "41",
        ]:
            assert words in result.stdout
        assert result.returncode == 1 and "ZeroDivisionError" in result.stdout + result.stderr
        assert sw.attach("seen").actors("more").get.call().get() == [40, 41]
        first = run_json("top", "seen")["ranks"][0]
        assert (first["metrics"]["calls"], first["metrics"]["failed_calls"]) == (4, 1)


def test_python_calls_a_cpp_actor():
    with sw.spawn_procs({"n": 2}, program=[RANK]) as procs:
        probes = procs.spawn("probe", "probe")
        assert probes.rank.call().get() == [0, 1]
        assert probes.scale.choose(np.float32(0.25), steps=2).get() == 0.5
        assert probes.pass_on.choose(probes.slice(n=1), "rank", None).get() == 1
        with pytest.raises(sw.ActorError, match="it threw: oh"):
            getattr(probes, "raise").choose("oh").get()
        with pytest.raises(TypeError, match="cannot be sent a set"):
            probes.echo.choose({1})
        tensors = procs.spawn("tensors", "tensors")
        with sw.Buffer(np.arange(5.0)) as buffer:
            assert tensors.sum.choose(buffer.handle).get() == 10
        out = np.zeros(3, np.float32)
        tensors.create.choose("w", [3], "f32").get().read_into(out).get()
        assert out.tolist() == [0, 1, 2]


def test_attaching_again_and_again_keeps_nothing_and_shows_output_once(capsys):
    def held():
        return len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd"))

    class Speaker(sw.Actor):
        @sw.endpoint
        def say(self, text):
            print(text)

    run_script('sw.spawn_procs({"n": 1}, name="watched", detach=True)')
    procs = sw.attach("watched")
    try:
        before = held()
        for _ in range(40):
            sw.attach("watched").states()
        assert held() < before + 10
        speaker, shown = procs.spawn("speaker", Speaker), []
        for word in "first", "second":
            speaker.say.call_one(word).get()
            wait_until(lambda w=word: shown.append(capsys.readouterr().out) or w in shown[-1])
        assert "".join(shown) == "[0] first\n[0] second\n"
    finally:
        procs.stop()


class Collector(sw.Actor):
    def __init__(self):
        self.kept = []

    @sw.endpoint
    def take(self, tensor, keeps):
        self.kept += [tensor] * keeps
        return [(float(one.min()), float(one.max())) for one in (*self.kept, tensor)]


def test_a_large_argument_keeps_its_values_while_later_ones_come(spawn, procs):
    collector, kept = spawn(Collector, on=procs.slice(dp=0, tp=0)), []
    for value in range(9):
        keeps = value % 3 == 0
        kept += [(value, value)] * keeps
        tensor = torch.full([1 << 20], float(value))
        assert collector.take.call_one(tensor, keeps).get() == [*kept, (value, value)]
