"""Reads boxes of checkpoint tensors from real publishers, in both of the ways that engines do."""

import random
from collections import defaultdict

import torch

import shardwire as sw
from shardwire._offered import list_everything
from shardwire.integrations._checkpoint_tensors import checkpoint_tensors


def offer_of(tensors):
    return [
        sw.OfferedTensor(name, str(one.dtype).removeprefix("torch."), tuple(one.shape))
        for name, one in tensors.items()
    ]


def boxes_in(shape, chance):
    """The whole tensor, and two random boxes."""
    yield [0] * len(shape), list(shape)
    for _ in range(2):
        spans = [sorted(chance.sample(range(size + 1), 2)) for size in shape]
        yield [start for start, _ in spans], [end - start for start, end in spans]


def cut(tensor, offset, shape):
    return tensor[tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))]


def strided_target(shape, dtype):
    """It has gaps, an offset and reversed dimensions, and is wider if it has floats."""
    dtype = torch.float64 if dtype.is_floating_point else dtype
    room = torch.zeros([size + 1 for size in reversed(shape)], dtype=dtype)
    return cut(room.permute(list(reversed(range(len(shape))))), [1] * len(shape), shape)


def assert_gives(handles, config, expected, tensors=None, **tolerances):
    offered = list_everything(handles)
    forms = {one.name: one for one in offered}
    tensors = tensors or checkpoint_tensors(config, offered)
    assert {name: (one.dtype, one.shape) for name, one in tensors.items()} == {
        name: (one.dtype, one.shape) for name, one in expected.items()
    }
    chance, wanted, reads = random.Random(0), defaultdict(list), []
    for name, one in tensors.items():
        for offset, shape in boxes_in(one.shape, chance):
            target, values = None, []
            if one.is_copy:
                target = strided_target(shape, one.dtype)
                for source, shard in one.shards(offset, target):
                    wanted[source].append(shard)
            for part in one.parts(offset, shape):
                form = forms[part.name]
                values.append(torch.empty(part.shape, dtype=getattr(torch, form.dtype)))
                wanted[part.name].append(sw.LocalShard(values[-1], form.shape, part.offset))
            reads.append((name, offset, shape, target, iter(values)))
    sw.Subscriber(handles, dict(wanted), ignore=["*"]).pull().get()
    tolerances = {"rtol": 0, "atol": 0} | tolerances
    for name, offset, shape, target, values in reads:
        right = cut(expected[name], offset, shape)
        found = tensors[name].assemble(offset, shape, values)
        torch.testing.assert_close({name: found}, {name: right}, **tolerances)
        assert next(values, None) is None, name
        assert target is None or torch.equal(target, right.to(target.dtype)), name
    return tensors


def assert_publishes(weights, config, expected, **tolerances):
    with sw.Publisher(weights, snapshot=False) as publisher:
        publisher.publish(1)
        return assert_gives([publisher.handle], config, expected, **tolerances)
