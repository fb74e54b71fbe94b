"""No cast of weights makes a finite value infinite, whether Shardwire or PyTorch does the cast."""

import math

import numpy as np
import pytest
import test_store
import torch
from safetensors.torch import save_file
from test_loading import Wrapped, pull, stage_and_commit
from torch import nn

import shardwire as sw

name, store = test_store.name, test_store.store

REFUSAL = r"its value -?65536(\.0)? would become infinite as F16; choose a dtype with a wider range"


def values(last, dtype=torch.bfloat16):
    return torch.tensor([math.inf, -math.inf, math.nan, last], dtype=dtype)


def holder(last, dtype=torch.bfloat16, key="w"):
    module = nn.Module()
    module.register_parameter(key, nn.Parameter(values(last, dtype)))
    return module


def hooked(hook, key="w"):
    module = holder(0, torch.float16, key)
    module.register_load_state_dict_pre_hook(lambda _, state, *__: hook(state))
    return module


def assert_holds(tensor, last):
    torch.testing.assert_close(tensor, values(last, tensor.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fetch", [pull, stage_and_commit])
@pytest.mark.parametrize(
    "make",
    [
        lambda: holder(0, torch.float16),
        lambda: hooked(lambda state: None),
        lambda: {"w": Wrapped(values(0, torch.float16))},
    ],
    ids=["plain", "hooked", "wrapped"],
)
def test_a_pull_is_refused_and_the_next_version_arrives(make, fetch):
    trainer, live = holder(-65536), make()
    with (
        sw.Publisher(trainer, snapshot=False) as publisher,
        sw.Subscriber([publisher.handle], live) as subscriber,
    ):
        publisher.publish(1)
        with pytest.raises(sw.ArgumentError, match=REFUSAL) as refusal:
            fetch(subscriber)
        assert refusal.value.tensor == "w" and subscriber.version is None
        publisher.retract()
        trainer.w.data[-1] = 65280
        publisher.publish(2)
        assert fetch(subscriber) == 2
        if isinstance(live, nn.Module):
            assert_holds(live.w.data, 65280)


def test_what_counts_is_the_value_that_a_load_hook_leaves():
    with sw.Publisher(holder(65536), snapshot=False) as publisher:
        publisher.publish(1)
        halved = hooked(lambda state: state.update(w=state["w"] / 2))
        assert pull(sw.Subscriber([publisher.handle], halved)) == 1
        assert_holds(halved.w.data, 32768)
        renamed = hooked(lambda state: state.update(v=state.pop("w")), "v")
        with pytest.raises(sw.ArgumentError, match=f"'v': {REFUSAL}"):
            pull(sw.Subscriber([publisher.handle], renamed))


def test_a_snapshot_is_refused_unless_the_tensor_stays_wide():
    options = {"snapshot": True, "dtype": torch.float16}
    with (
        sw.Publisher(holder(65536), **options) as publisher,
        pytest.raises(sw.ArgumentError, match=f"'w': {REFUSAL}.*`wide`"),
    ):
        publisher.publish(1)
    with sw.Publisher(holder(65536), wide=["w"], **options) as publisher:
        publisher.publish(1)
        pull(sw.Subscriber([publisher.handle], live := holder(0)))
        assert_holds(live.w.data, 65536)


def test_a_checkpoint_is_refused(tmp_path):
    save_file({"w": values(65536)}, tmp_path / "model.safetensors")
    with (
        sw.open_checkpoint(tmp_path) as source,
        pytest.raises(sw.ArgumentError, match=f"'w': .*{REFUSAL}"),
    ):
        pull(sw.Subscriber([source.handle], holder(0, torch.float16)))


@pytest.mark.parametrize("source", [torch.Tensor.clone, torch.Tensor.numpy])
@pytest.mark.parametrize("target", [torch.Tensor.clone, torch.Tensor.numpy])
@pytest.mark.parametrize("around", [lambda one: one, lambda one: [one]], ids=["lone", "listed"])
def test_a_get_is_refused(store, source, target, around):
    into = target(values(0, torch.float16))
    store.put("t", around(source(values(65536, torch.float32)))).get()
    with pytest.raises(sw.ArgumentError, match=REFUSAL):
        store.get("t", around(into)).get()
    store.put("t", around(source(values(65504, torch.float32)))).get()
    store.get("t", around(into)).get()
    assert_holds(torch.from_numpy(np.asarray(into)), 65504)


@pytest.mark.parametrize(
    "make",
    [torch.Tensor.to_sparse, lambda one: torch.nested.nested_tensor([one], layout=torch.jagged)],
    ids=["sparse", "jagged"],
)
def test_a_get_of_a_tensor_that_is_not_dense_is_refused(store, make):
    store.put("t", make(values(65536, torch.float32))).get()
    with pytest.raises(sw.ArgumentError, match=REFUSAL):
        store.get("t", make(values(1, torch.float16))).get()
    store.put("t", make(values(65504, torch.float32))).get()
    store.get("t", make(values(1, torch.float16))).get()
