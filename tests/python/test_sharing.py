"""`share`, which moves tensors that exist into shareable memory."""

import numpy as np
import pytest
import torch
from test_storage_holds import SIZE, holds

import shardwire as sw


def is_shareable(tensor):
    with open("/proc/self/maps") as maps:
        rows = [line.split()[0].split("-") for line in maps if "memfd:shardwire" in line]
    return any(int(first, 16) <= tensor.data_ptr() < int(end, 16) for first, end in rows)


def tied_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(9, 6), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 9)
    )
    model[2].weight = model[0].weight
    return model


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(9)).square().sum().backward()
    optimizer.step()


def test_a_model_goes_on_training_as_one_that_was_not_moved():
    models = tied_model(), tied_model()
    optimizers = [torch.optim.Adam(one.parameters()) for one in models]
    view = models[0][0].weight.detach()[2:, 1]
    for step in range(4):
        if step == 2:
            assert not is_shareable(view)
            assert sw.share(models[0]) is models[0]
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer)
    moved, plain = (one.state_dict() for one in models)
    assert all(map(is_shareable, moved.values()))
    torch.testing.assert_close(moved, plain, rtol=0, atol=0)
    assert torch.equal(view, plain["0.weight"][2:, 1])
    assert moved["0.weight"].data_ptr() == moved["2.weight"].data_ptr()


def test_the_old_memory_is_freed_and_a_second_call_moves_nothing():
    tensor = torch.ones(SIZE)
    old = tensor.data_ptr()
    new = sw.share(tensor).data_ptr()
    assert not holds(old, 1) and holds(new, 1)
    assert sw.share({"w": tensor})["w"].data_ptr() == new


def test_offloading_one_tensor_frees_its_pages():
    weights = sw.share({"a": torch.ones(SIZE), "b": torch.ones(SIZE)})
    address = weights["a"].data_ptr()
    weights["a"].untyped_storage().resize_(0)
    assert not holds(address, 1) and weights["b"].min() == 1


def test_an_array_on_the_old_memory_stays_readable():
    tensor = torch.ones(SIZE)
    array = tensor.numpy()
    sw.share(tensor).fill_(2)
    assert holds(array.ctypes.data, 1)


def test_what_cannot_or_need_not_move_stays():
    kept = torch.ones(4).share_memory_()
    address = kept.data_ptr()
    model = torch.nn.Sequential(torch.nn.LazyLinear(3), torch.nn.Linear(2, 2, device="meta"))
    model.register_buffer("kept", kept)
    model.register_buffer("empty", torch.ones(0))
    model.register_buffer("sparse", torch.eye(3).to_sparse())
    assert sw.share(model).kept.data_ptr() == address


def test_memory_in_use_is_refused_and_nothing_moves():
    weights = {"free": torch.ones(4), "used": torch.ones(4)}
    with sw.Buffer(weights["used"]), pytest.raises(sw.ArgumentError, match=r"'used'.*before"):
        sw.share(weights)
    assert not is_shareable(weights["free"])
    with pytest.raises(TypeError, match=r"'w'.*sw\.empty"):
        sw.share({"w": np.ones(3)})
    with pytest.raises(TypeError, match="pass a module"):
        sw.share([torch.ones(3)])


class Generator(sw.Actor):
    def __init__(self, handle):
        self.live = sw.share({"weight": torch.zeros(1, SIZE)})
        self.subscriber = sw.Subscriber([handle], self.live)

    @sw.endpoint
    def pull(self):
        self.subscriber.pull(timeout=10).get()
        return float(self.live["weight"].min())


def test_a_model_that_is_offloaded_and_shared_again_at_one_address_is_read(spawn, procs):
    model, addresses = torch.nn.Linear(SIZE, 1, bias=False), []
    with sw.Publisher(model, snapshot=False) as publisher:
        generator = spawn(Generator, publisher.handle, on=procs.slice(dp=0, tp=0))
        for version in range(1, 7):
            addresses.append(sw.share(model).weight.data.fill_(version).data_ptr())
            publisher.publish(version)
            assert generator.pull.call_one().get() == version
            publisher.retract()
            model.weight.data = torch.zeros(1, SIZE)
    assert len(set(addresses)) < len(addresses)
