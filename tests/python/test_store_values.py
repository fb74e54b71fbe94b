"""Tensors that are not dense, and tensors inside other values."""

import collections

import numpy as np
import pytest
import test_store
import torch
from tensordict import TensorDict

import shardwire as sw

name, store = test_store.name, test_store.store

Pair = collections.namedtuple("Pair", "left right")


def nested(kind, start=0):
    rows = [torch.arange(start, start + 2.0 * length).view(-1, 2) for length in (3, 0, 400)]
    if kind == "with holes":
        padded = torch.arange(start, start + 30.0).view(3, 5, 2)
        starts, lengths = torch.tensor([1, 0, 2]), torch.tensor([3, 1, 2])
        return torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)
    return torch.nested.nested_tensor(rows, layout=getattr(torch, kind))


def rows_of(tensor):
    return [row.tolist() for row in tensor.unbind()]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("kind", ["jagged", "strided", "with holes"])
def test_nested_tensors_come_back_wherever_they_are(store, kind):
    tensor = nested(kind)
    batch = TensorDict(ids=tensor, reward=torch.ones(3), batch_size=[3])
    store.put_batch({"alone": tensor, "dict": {"ids": [tensor]}, "batch": batch}).get()
    store.put_state_dict("state", {"rollout": batch, "ids": tensor}).get()
    got, state = store.get_batch(["alone", "dict", "batch"]).get(), store.get("state").get()
    assert got["batch"].batch_size == (3,)
    found = [got["alone"], got["dict"]["ids"][0], got["batch"]["ids"]]
    for one in [*found, state["ids"], state["rollout"]["ids"]]:
        assert one.layout == tensor.layout and rows_of(one) == rows_of(tensor)
    into = nested(kind, 7)
    assert store.get("alone", into).get() is into and rows_of(into) == rows_of(tensor)
    into = {"ids": nested(kind, 7)}
    got = store.get_state_dict("state", into, ignore=["rollout.*"]).get()
    assert got["ids"] is into["ids"] and rows_of(into["ids"]) == rows_of(tensor)


def test_a_jagged_tensor_with_other_rows_is_not_filled(store):
    store.put("jagged", nested("jagged")).get()
    with pytest.raises(sw.PlanError, match="shape"):
        store.get("jagged", nested("with holes")).get()


def test_a_sparse_tensor_comes_back(store):
    store.put("sparse", torch.eye(3).to_sparse()).get()
    got = store.get("sparse").get()
    assert got.is_sparse and torch.equal(got.to_dense(), torch.eye(3))


def listed(value):
    inner = {"w": torch.nn.Parameter(torch.full((4, 2), value + 1)), "n": 5}
    return {"parts": [torch.full((2,), value), Pair(inner, np.full(3, value + 2))]}


@pytest.mark.parametrize("put, get", [("put", "get"), ("put_state_dict", "get_state_dict")])
def test_tensors_in_lists_keep_their_kind_and_are_filled_in_place(store, put, get):
    getattr(store, put)("listed", listed(1.0)).get()
    into = listed(9.0)
    getattr(store, get)("listed", into).get()
    for one in (into, getattr(store, get)("listed").get()):
        first, pair = one["parts"]
        assert first.tolist() == [1, 1] and pair.right.tolist() == [3, 3, 3]
        assert isinstance(pair.right, np.ndarray) and isinstance(pair.left["w"], torch.nn.Parameter)
        assert pair.left["w"].tolist() == [[2, 2]] * 4 and pair.left["w"].requires_grad
    into["parts"].append(torch.ones(1))
    with pytest.raises(sw.PlanError, match=r"parts.*\[2\]"):
        getattr(store, get)("listed", into).get()


def test_a_list_may_hold_shards_or_be_left_out(store):
    whole = torch.arange(8.0).view(4, 2)
    store.put_state_dict("listed", {"parts": [whole, 1], "w": whole + 1}).get()
    got = store.get_state_dict("listed", {"w": torch.empty(4, 2)}).get()
    assert torch.equal(got["parts"][0], whole)
    shard = sw.LocalShard(torch.empty(2, 2), (4, 2), (2, 0))
    got = store.get_state_dict("listed", {"parts": [shard, 0]}, ignore=["w"]).get()
    assert got == {"parts": [shard, 1]} and torch.equal(shard.tensor, whole[2:])


def test_a_modules_load_hooks_run(store):
    def transposing():
        def transpose(module, state, prefix, *_):
            state[prefix + "weight"] = state[prefix + "weight"].T

        inner = torch.nn.Linear(3, 3)
        inner.register_state_dict_post_hook(transpose)
        inner.register_load_state_dict_pre_hook(transpose)
        return torch.nn.Sequential(inner)

    source, target = transposing(), transposing()
    store.put_state_dict("hooked", source).get()
    store.get_state_dict("hooked", target).get()
    assert torch.equal(target(torch.ones(3)), source(torch.ones(3)))


def test_a_get_counts_as_a_write(store):
    source, target, tensor = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.zeros(2)
    store.put_state_dict("module", source).get()
    store.put("tensor", torch.ones(2)).get()
    before = target.weight._version
    store.get_state_dict("module", target).get()
    store.get("tensor", tensor).get()
    assert target.weight._version > before and tensor._version > 0
