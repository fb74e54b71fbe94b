"""`sw.stream` and `sw.list_offered`."""

import fnmatch
import functools
import gc
import pickle
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import wait_until
from safetensors.torch import save_file
from scripts import run_script
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwire as sw
from shardwire._offered import list_everything

SMALL_BUDGET = "64KiB"


def published(weights, version=1, snapshot=False, **options):
    publisher = sw.Publisher(weights, snapshot=snapshot, **options)
    publisher.publish(version)
    return publisher


def assert_same(got, wanted):
    torch.testing.assert_close(dict(got), dict(wanted), rtol=0, atol=0)


def layers(seed):
    torch.manual_seed(seed)
    made = nn.Sequential(*(nn.Linear(37, 37) for _ in range(12)))
    made[11].weight = made[0].weight
    return made


class Trainer(sw.Actor):
    def __init__(self):
        torch.set_num_threads(1)
        dist.init_process_group("gloo")
        self.model = fully_shard(layers(1), mesh=init_device_mesh("cpu", (2,)))
        self.publisher = published(self.model)

    @sw.endpoint
    def handle(self):
        return self.publisher.handle


class Reader(sw.Actor):
    """Its budget holds a few tensors, so its streams take many batches."""

    @sw.endpoint
    def open(self, handles):
        self.stream = sw.stream(handles)
        return self.stream.version

    @sw.endpoint
    def take(self, count=None):
        """The tensors that came, and the error that ended them."""
        taken = {}
        try:
            while len(taken) != count and (pair := next(self.stream, None)):
                taken[pair[0]] = np.array(pair[1].tolist(), np.float32)
        except sw.Error as failure:
            return taken, failure
        return taken, None

    @sw.endpoint
    def drop(self):
        del self.stream


@pytest.fixture(scope="module")
def ranks(environment):
    with sw.spawn_procs({"dp": 2}, env={"SHARDWIRE_STAGING_BUDGET": SMALL_BUDGET}) as made:
        yield made


@pytest.fixture(scope="module")
def fsdp(ranks):
    return ranks.spawn("trainer", Trainer).handle.call().get()


@pytest.fixture(scope="module")
def reader(ranks):
    return ranks.spawn("reader", Reader).slice(dp=0)


def test_fsdp_shards_come_whole_and_layer_by_layer(fsdp):
    with sw.stream(fsdp) as stream:
        got = list(stream)
    wanted = layers(1).state_dict()
    assert_same(got, wanted)
    assert [name for name, _ in got] == [f"{i}.{x}" for i in range(12) for x in ("bias", "weight")]
    assert sw.list_offered(fsdp) == [(name, "float32", one.shape) for name, one in got]
    assert stream.version == 1
    assert stream.report["useful_bytes"] == sum(one.nbytes for one in wanted.values())
    assert next(stream, None) is None
    tensors = dict(got)
    tensors["0.weight"].zero_()
    assert torch.equal(tensors["11.weight"], wanted["0.weight"])


def test_many_batches_from_another_process(fsdp, reader):
    reader.open.call_one(fsdp).get()
    taken, failure = reader.take.call_one().get()
    assert failure is None
    assert_same({name: torch.tensor(one) for name, one in taken.items()}, layers(1).state_dict())


def test_parts_are_exactly_what_is_fetched(fsdp):
    whole = layers(1).state_dict()
    parts = [
        ("3.weight", (10, 5), torch.Size([20, 3])),
        ("0.bias", [np.int64(36)], [1]),
        ("3.weight", (0, 0), (37, 37)),
        ("3.weight", (10, 5), (20, 3)),
        ("2.weight", (37, 0), (0, 37)),
    ]
    stream = sw.stream(fsdp, parts=iter(parts), ignore="*")
    got = list(stream)
    assert [name for name, _ in got] == [name for name, *_ in parts]
    for (name, offset, shape), (_, tensor) in zip(parts, got, strict=True):
        box = tuple(slice(first, first + size) for first, size in zip(offset, shape, strict=True))
        assert torch.equal(tensor, whole[name][box])
    assert stream.report["useful_bytes"] == sum(one.nbytes for _, one in got)
    assert list(sw.stream(fsdp, parts=[])) == []


@pytest.mark.parametrize(
    "options, kind, words",
    [
        ({"version": 0}, sw.VersionGoneError, "has passed"),
        ({"version": 2, "timeout": 0.1}, sw.DeadlineError, "has not published version 2"),
        ({"version": -1}, sw.ArgumentError, "negative"),
        ({"parts": [("0.wieght", (0, 0), (1, 1))]}, sw.PlanError, r"nearest names are \[0.weight"),
        ({"parts": [("0.bias", (30,), (8,))]}, sw.PlanError, "not within"),
        ({"parts": [("0.bias", (0, 0), (1, 1))]}, sw.PlanError, "not within"),
        ({"parts": ["0.bias"]}, TypeError, r"give \(name, offset, shape\)"),
        ({"device": "meta"}, sw.ArgumentError, "'cpu', 'cuda'"),
        ({"rename": {}}, TypeError, "pass a function"),
        ({"rename": len}, TypeError, "rename gave a int"),
        ({"rename": {}.__getitem__}, KeyError, "0.bias"),
        ({"rename": lambda name: name[-4:]}, sw.PlanError, "both '0.bias' and '1.bias'"),
    ],
)
def test_the_call_itself_refuses(fsdp, options, kind, words):
    with pytest.raises(kind, match=words):
        sw.stream(fsdp, **options)


def test_a_missing_rank_and_another_run_are_refused(fsdp):
    with pytest.raises(sw.PlanError, match="no source holds"):
        sw.stream(fsdp[:1])
    other = published({"x": torch.ones(1)}, run="other")
    with pytest.raises(sw.PlanError, match="belongs to"):
        sw.stream([*fsdp, other.handle])


def test_rename_comes_before_ignore_and_parts(fsdp):
    def rename(name):
        return None if name.endswith("bias") else f"model.{name}"

    whole = layers(1).state_dict()
    got = sw.stream(fsdp, rename=rename, ignore=["model.?.*"], device=torch.device("cpu"))
    assert_same(got, {f"model.{i}.weight": whole[f"{i}.weight"] for i in (10, 11)})
    got = sw.stream(fsdp, rename=rename, parts=[("model.4.weight", (1, 0), (2, 37))])
    assert_same(got, {"model.4.weight": whole["4.weight"][1:3]})


class Odd(nn.Linear):
    def __init__(self):
        super().__init__(2, 2, bias=False)
        self.register_buffer("nothing", torch.empty(0))
        self.register_buffer("sparse", torch.eye(3).to_sparse())

    def get_extra_state(self):
        return {"step": 1}


def test_only_weights_are_listed_and_streamed():
    model = nn.Sequential(Odd())
    with published(model) as publisher:
        handles = [publisher.handle]
        names = [one.name for one in sw.list_offered(handles)]
        assert names == ["0.sparse", "0.weight"]
        everything = [one.name for one in list_everything(handles)]
        assert everything == ["0._extra_state", "0.nothing.$spare", *names]
        for rename in None, {name: name for name in names}.__getitem__:
            got = dict(sw.stream(handles, rename=rename))
            assert_same(got, {name: model.state_dict()[name] for name in names})


def test_a_pickled_tensor_never_passes_for_bytes():
    with published(Odd()) as publisher:
        run_script(
            f"""
            handle = sw.PublisherHandle.from_bytes({publisher.handle.to_bytes()!r})
            try:
                list(sw.stream([handle]))
            except sw.PlanError as failure:
                sys.exit(failure.tensor != "sparse")
            sys.exit("it yielded the pickle")
            """
        )


def test_it_waits_for_a_source_that_has_no_tensors_yet():
    first, second = {"a": np.ones(2)}, {}
    with published(first) as early, sw.Publisher(lambda: second, snapshot=False) as late:
        handles = [early.handle, late.handle]
        with pytest.raises(sw.DeadlineError, match="has not published version 1"):
            sw.stream(handles, 1, timeout=1)
        second["b"] = np.ones(2)
        threading.Timer(0.2, late.publish, [1]).start()
        assert list(dict(sw.stream(handles, 1))) == ["a", "b"]


def test_a_reader_follows_many_sources_whose_tensors_change_at_once():
    def offered(rank):
        return {f"{rank}.{number}": np.ones(2) for number in range(count)}

    count = 1
    ranks = [published(functools.partial(offered, rank), snapshot=True) for rank in range(24)]
    subscriber = sw.Subscriber(
        [one.handle for one in ranks],
        {f"{rank}.0": np.zeros(2) for rank in range(24)},
        ignore="*.1",
    )
    assert subscriber.pull().get() == 1
    count = 2
    for one in ranks:
        one.publish(2)
    assert subscriber.pull().get() == 2


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_a_weight_never_comes_without_its_adapter_merged(options):
    from test_peft import llama

    model = llama("q_proj", **options)
    with published(model) as publisher:
        with pytest.raises(sw.PlanError, match=r"q_proj\.weight'.*merge_adapter"):
            sw.stream([publisher.handle])
        adapter = dict(sw.stream([publisher.handle], ignore="*q_proj.weight"))
        assert fnmatch.filter(adapter, "*lora_B*")
        publisher.retract()
        model.merge_adapter()
        publisher.publish(2)
        assert not fnmatch.filter(dict(sw.stream([publisher.handle])), "*lora*")


def test_of_pefts_two_copies_only_the_trained_one_is_streamed():
    from test_peft import llama  # Slow to import, and the ranks import this file.

    model = llama("q_proj", modules_to_save=["lm_head"])
    model.merge_adapter()
    with published(model) as publisher:
        got = dict(sw.stream([publisher.handle]))
        spare = "lm_head.$spare.weight"
        original = dict(sw.stream([publisher.handle], parts=[(spare, (0, 0), (11, 8))]))
    head = model.base_model.model.lm_head
    assert fnmatch.filter(got, "lm_head*") == ["lm_head.weight"]
    assert torch.equal(got["lm_head.weight"], head.modules_to_save["default"].weight)
    assert torch.equal(original[spare], head.original_module.weight)


def test_a_checkpoint_streams_in_its_dtypes(tmp_path):
    stored = {
        "big": torch.randn(1500, 1000).bfloat16(),
        "codes": torch.randn(4, 4).to(torch.float8_e4m3fn),
        "flag": torch.tensor(True),
    }
    save_file(stored, tmp_path / "model.safetensors")
    with sw.open_checkpoint(tmp_path) as source, sw.stream([source.handle]) as stream:
        assert stream.version == 0
        assert_same(stream, stored)


def test_a_stream_that_was_closed_early_never_ends_quietly():
    publisher = published({"a": torch.ones(2), "b": torch.ones(2)})
    with sw.stream([publisher.handle]) as stream:
        next(stream)
        with pytest.raises(TypeError, match="stays in its process"):
            pickle.dumps(stream)
    for _ in range(2):
        with pytest.raises(sw.CancelledError, match="before its last tensor"):
            next(stream)


@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize("moment", ["_futures.Future._result", "_weight_stream.to_torch"])
def test_ctrl_c_never_skips_a_tensor_in_silence(monkeypatch, names, moment):
    def interrupt(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    publisher = published({name: torch.ones(2) for name in names})
    stream = sw.stream([publisher.handle])
    wait_until(lambda: stream.report["useful_bytes"])
    monkeypatch.setattr(f"shardwire.{moment}", interrupt)
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    with pytest.raises(sw.CancelledError):
        list(stream)


def ones():
    return {f"w.{i}": torch.ones(1024) for i in range(60)}


def step(weights):
    for one in weights.values():
        one += 1


def assert_cut_short(taken, failure, kind):
    assert isinstance(failure, kind)
    assert len(taken) < 60
    assert all((one == 1).all() for one in taken.values())


def test_retract_waits_for_a_stream(reader):
    publisher = published(weights := ones())
    reader.open.call_one([publisher.handle]).get()
    trainer = threading.Thread(target=lambda: (publisher.retract(), step(weights)))
    trainer.start()
    trainer.join(0.2)
    assert trainer.is_alive()
    taken, failure = reader.take.call_one().get()
    trainer.join()
    assert (failure, len(taken)) == (None, 60)
    assert all((one == 1).all() for one in taken.values())


def test_a_slow_consumer_loses_its_version(reader):
    publisher = published(weights := ones(), max_hold=0.2)
    reader.open.call_one([publisher.handle]).get()
    publisher.retract()
    step(weights)
    publisher.publish(2)
    assert_cut_short(*reader.take.call_one().get(), sw.VersionGoneError)
    assert isinstance(reader.take.call_one().get()[1], sw.VersionGoneError)


def test_a_write_with_no_retract_is_noticed_before_the_tensor_is_yielded(reader):
    publisher = published(weights := ones())
    reader.open.call_one([publisher.handle]).get()
    weights["w.31"][500] = 2
    taken, failure = reader.take.call_one().get()
    assert_cut_short(taken, failure, sw.MismatchError)
    assert failure.tensors == ["w.31"]


def test_a_dropped_stream_frees_its_lease(reader):
    gc.collect()
    publisher = published(ones(), max_hold=600)
    reader.open.call_one([publisher.handle]).get()
    assert sw.metrics()["leases"] == 1
    reader.drop.call_one().get()
    wait_until(lambda: sw.metrics()["leases"] == 0)


def test_memory_stays_within_the_budget_and_arrays_come_without_pytorch():
    run_script(
        """
        def peak():
            with open("/proc/self/status") as status:
                return next(int(x.split()[1]) >> 10 for x in status if x.startswith("VmHWM"))

        weights = {f"w.{i}": np.full(1 << 20, i, np.float32) for i in range(64)}
        publisher = sw.Publisher(weights, snapshot=False)
        publisher.publish(1)
        before, count = peak(), 0
        stream = sw.stream([publisher.handle])
        time.sleep(0.3)
        for name, array in stream:
            assert type(array) is np.ndarray and array.flags.writeable
            assert array.min() == array.max() == count and name == f"w.{count}"
            count += 1
        assert count == 64 and "torch" not in sys.modules
        assert peak() - before < 48, peak() - before
        """,
        SHARDWIRE_STAGING_BUDGET="32MiB",
    )
