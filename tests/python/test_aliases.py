"""Tensors and arrays that share memory in a message."""

import numpy as np
import pytest
import torch

import shardwire as sw
from shardwire._messages import pickle_apart


class Mirror(sw.Actor):
    @sw.endpoint
    def echo(self, value):
        return value


@pytest.fixture
def echo(procs, spawn):
    mirror = spawn(Mirror, on=procs.slice(dp=0, tp=0))
    return lambda value: mirror.echo.call_one(value).get()


def bytes_sent(value):
    pickled, pieces = pickle_apart(value)
    return len(pickled) + sum(piece.memory.nbytes for piece, _ in pieces)


VIEWS = {
    "equal": lambda whole: [whole, whole[:]],
    "transposed": lambda whole: [whole, whole.T, whole[1], whole[2:, 3]],
    "overlapping": lambda whole: [whole[1:4, 1:], whole[3:6]],
    "equal columns": lambda whole: [whole[:, 1], whole[:, 1]],
    "two far groups": lambda whole: [whole[0], whole[0, 3:], whole[-1, 1:], whole[-1, ::2]],
    "with a scalar and an empty one": lambda whole: [whole[1], whole[1, 2, ...], whole[:0]],
}


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("side", [7, 400])
@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_a_write_is_seen_as_it_would_be_by_the_sender(echo, library, side, views):
    sent = views(library.arange(side * side, dtype=library.float32).reshape(side, side))
    assert bytes_sent(sent) <= 2 * sum(one.nbytes for one in sent) + 8192
    got = echo(sent)
    for step, (old, new) in enumerate(zip(sent, got, strict=True)):
        old += step + 1
        new += step + 1
        assert [one.tolist() for one in got] == [one.tolist() for one in sent]


def test_tied_weights_stay_tied_and_travel_once(echo):
    model = torch.nn.Sequential(torch.nn.Embedding(999, 128), torch.nn.Linear(128, 999, bias=False))
    model[1].weight = model[0].weight
    assert bytes_sent(model.state_dict()) < 1.1 * model[0].weight.nbytes
    copy, state = echo((model, model.state_dict()))
    assert copy[0].weight is copy[1].weight and type(copy[0].weight) is torch.nn.Parameter
    assert copy[0].weight.requires_grad and not state["0.weight"].requires_grad
    state["1.weight"] += 1
    assert torch.equal(state["0.weight"], model[0].weight + 1)
    assert torch.equal(copy[0].weight, model[0].weight + 1)


def test_views_of_other_types_and_directions(echo):
    tensor, array = torch.zeros(9, dtype=torch.int64), np.zeros((3, 3), order="F")
    whole, raw = echo([tensor[3:], tensor.view(torch.uint8)[23:]])
    raw[1] = 7
    assert whole.tolist() == [7, 0, 0, 0, 0, 0]
    whole, backwards, fixed = echo([array, array[::-1], np.broadcast_to(array[0], (2, 3))])
    backwards[2, 1] = 5
    assert whole[0, 1] == 5 and fixed.tolist() == [[0, 5, 0]] * 2 and not fixed.flags.writeable


def test_a_read_only_alias_leaves_the_other_writable(echo):
    array = np.zeros(1000)
    (fixed := array.view()).flags.writeable = False
    fixed, array = echo([fixed, array])
    array += 1
    assert fixed.sum() == 1000 and not fixed.flags.writeable
