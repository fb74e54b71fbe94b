"""A module that has not changed is not read again, and every change to one is still noticed."""

import pytest
import torch
from scripts import run_script
from test_storage_holds import SIZE, holds

import shardwire as sw
from shardwire import _offering, _unchanged


def make_model():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model[0].register_buffer("cache", torch.ones(2), persistent=False)
    return model


def set_data(change):
    return lambda model: setattr(model[0].weight, "data", change(model[0].weight.data))


def double(part, state, prefix, _):
    state[f"{prefix}weight"] = 2 * part.weight.detach()


class WithExtraKey(torch.nn.Linear):
    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}more"] = torch.ones(1)


def reallocate(model):
    storage = model[0].weight.untyped_storage()
    storage.resize_(1 << 20)


TO_TENSORS = {
    "new data": set_data(lambda one: one + 1),
    "transposed": set_data(torch.t),
    "narrowed": set_data(lambda one: one[:2]),
    "other dtype": lambda model: (
        model.requires_grad_(False) and set_data(lambda one: one.view(torch.int32))(model)
    ),
    "reallocated": reallocate,
    "swapped": lambda model: torch.utils.swap_tensors(
        model[0].weight, torch.nn.Parameter(torch.ones(4, 4))
    ),
    "new parameter": lambda model: setattr(model[0], "weight", torch.nn.Parameter(torch.ones(4))),
    "no parameter": lambda model: setattr(model[0], "bias", None),
    "new buffer": lambda model: setattr(model[1], "running_var", torch.zeros(4)),
    "first buffer": lambda model: model.register_buffer("steps", torch.ones(1)),
    "persistent": lambda model: model[0]._non_persistent_buffers_set.clear(),
    "new layer": lambda model: model.__setitem__(0, torch.nn.Linear(4, 4)),
    "added layer": lambda model: model.append(torch.nn.Linear(4, 4)),
    "deleted layer": lambda model: model.__delitem__(0),
}
TO_SAVING = {
    "hook": lambda model: model[0]._register_state_dict_hook(double),
    "class": lambda model: setattr(model[0], "__class__", WithExtraKey),
    "method": lambda model: setattr(model[1], "state_dict", lambda **_: None),
}


@pytest.mark.parametrize("snapshot", [False, True])
@pytest.mark.parametrize("change", [*TO_TENSORS, *TO_SAVING])
def test_a_publisher_offers_the_module_as_it_is_after(change, snapshot):
    model = make_model()
    with sw.Publisher(model, snapshot=snapshot) as publisher:
        for version in (1, 2):
            publisher.publish(version)
            publisher.retract()
        (TO_TENSORS | TO_SAVING)[change](model)
        publisher.publish(3)
        offered = dict(sw.stream([publisher.handle]))
    torch.testing.assert_close(offered, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("change", TO_TENSORS)
def test_a_subscriber_refuses_the_module_after(change):
    model = make_model()
    with (
        sw.Publisher(make_model(), snapshot=True) as publisher,
        sw.Subscriber([publisher.handle], model) as subscriber,
    ):
        publisher.publish(1)
        subscriber.pull().get()
        TO_TENSORS[change](model)
        with pytest.raises(sw.PlanError, match="since the Subscriber was made"):
            subscriber.pull().get()


@pytest.mark.parametrize("as_weights", [lambda model: model, torch.nn.Module.state_dict])
def test_training_and_generating_have_no_tensor_looked_at_again(as_weights, monkeypatch):
    trained, live = make_model(), make_model()
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)
    with (
        sw.Publisher(as_weights(trained), snapshot=False) as publisher,
        sw.Subscriber([publisher.handle], as_weights(live)) as subscriber,
    ):
        monkeypatch.delattr(_unchanged, "places_of")
        monkeypatch.delattr(_offering, "Offer")
        for version in (1, 2, 3):
            publisher.retract()
            trained.train()(torch.randn(3, 4)).square().sum().backward()
            optimizer.step()
            trained.eval()[0].cache, live[0].cache = torch.ones(2), torch.ones(2)
            publisher.publish(version)
            subscriber.pull().get()
            torch.testing.assert_close(live.state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_publisher_keeps_no_memory_that_a_module_gives_up_between_versions(snapshot):
    model = torch.nn.Linear(SIZE, 1, bias=False)
    with sw.Publisher(model, snapshot=snapshot) as publisher:
        for version in (1, 2):
            address = model.weight.data.fill_(version).data_ptr()
            publisher.publish(version)
            model.weight.data = torch.zeros(1, SIZE)
            assert holds(address, version) != snapshot
            assert dict(sw.stream([publisher.handle]))["weight"].min() == version
            publisher.retract()
            assert not holds(address, version)


@pytest.mark.parametrize("end", ["close", "retract"])
@pytest.mark.parametrize("free", ["data = torch.empty(0)", "untyped_storage().resize_(0)"])
def test_memory_that_is_freed_after_a_version_was_cut_short_outlives_its_copies(end, free):
    run_script(
        f"""
        import time, torch
        live = {{"weight": torch.zeros(1, 32 << 20)}}
        for delay in (0.002, 0.004, 0.008):
            model = torch.nn.Module()
            model.weight = torch.nn.Parameter(torch.ones(1, 32 << 20))
            publisher = sw.Publisher(model, snapshot=False, max_hold=delay)
            with sw.Subscriber([publisher.handle], live) as subscriber:
                for version in (1, 2):
                    publisher.retract()
                    publisher.publish(version)
                    pull = subscriber.pull(version, timeout=20)
                    pull.get() if version == 1 else time.sleep(delay)
                publisher.{end}()
                model.weight.{free}
                publisher.close()
                try:
                    pull.get()
                except sw.Error:
                    continue
                assert live["weight"].min() == 1
        """,
        SHARDWIRE_LOG_LEVEL="off",
    )
