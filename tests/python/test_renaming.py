"""A subscriber's `rename`, with each kind of destination."""

import gc
import weakref

import pytest
import torch
from test_loading import Quantised, Stateful, assert_same, memory_of
from test_peft import assert_computes_alike, llama
from test_stream import published
from torch import nn

import shardwire as sw


def without_prefix(name):
    return name.removeprefix("policy.") if name.startswith("policy.") else None


def within_policy(module):
    return nn.ModuleDict({"policy": module, "critic": nn.Linear(2, 2)})


def test_a_dict_takes_swapped_names_and_shards():
    offered = {"a": torch.arange(8.0), "b": -torch.arange(8.0), "c": torch.ones(1)}
    live = {"a": torch.zeros(8), "b": sw.LocalShard(half := torch.zeros(4), (8,), (4,))}
    publisher = published(offered)
    subscriber = sw.Subscriber([publisher.handle], live, rename={"a": "b", "b": "a"}.get)
    assert subscriber.pull().get() == subscriber.verify().get() == 1
    assert torch.equal(live["a"], offered["b"]) and torch.equal(half, offered["a"][4:])
    half[0] = 0
    with pytest.raises(sw.MismatchError) as caught:
        subscriber.verify().get()
    assert caught.value.tensors == ["b"]


def test_a_module_with_extra_state_follows_other_sources():
    generator = nn.Sequential(nn.Linear(2, 2), Stateful())
    subscriber = None
    for prefix, state in ("policy", "short"), ("actor", "long" * 1000):
        trainer = nn.Sequential(nn.Linear(2, 2), Stateful())
        trainer[1].state = state
        publisher = published(nn.ModuleDict({prefix: trainer}))
        subscriber = subscriber or sw.Subscriber(
            [publisher.handle], generator, rename=lambda name: name.partition(".")[2]
        )
        subscriber.set_sources([publisher.handle])
        subscriber.stage().get()
        subscriber.commit()
        assert_same(memory_of(generator), memory_of(trainer))


def test_pefts_spare_copy_follows_its_tensor():
    trainer, generator = (llama("q_proj", modules_to_save=["lm_head"]) for _ in range(2))
    seen = []
    publisher = published(within_policy(trainer))
    rename = lambda name: seen.append(name) or without_prefix(name)  # noqa: E731
    sw.Subscriber([publisher.handle], generator, rename=rename).pull().get()
    assert_computes_alike(trainer, generator)
    assert_same(dict(generator.state_dict()), dict(trainer.state_dict()))
    assert len(seen) == len(set(seen)) and not any("$" in name for name in seen)


def test_the_function_is_not_asked_about_notes_on_adapters():
    from test_peft import llama

    trainer, generator = llama("q_proj"), llama("q_proj")
    with sw.Publisher(trainer, snapshot=False) as publisher:
        publisher.publish(1)
        table = {one.name: one.name for one in sw.list_offered([publisher.handle])}
        subscriber = sw.Subscriber([publisher.handle], generator, rename=table.__getitem__)
        assert subscriber.pull().get() == 1


def test_a_wrapper_subclass_gets_its_own_codes():
    trainer, generator = nn.Module(), nn.Module()
    trainer.register_buffer("w", Quantised(torch.randn(4, 4), torch.rand(())))
    generator.register_buffer("v", Quantised(torch.randn(4, 4), torch.rand(())))
    publisher = published(trainer)
    sw.Subscriber(
        [publisher.handle], {"v": generator.v}, rename={"w": "v"}.__getitem__
    ).pull().get()
    assert_same(generator.v, trainer.w)


def test_a_traced_loader_sees_the_new_names():
    trainer, generator = nn.Linear(3, 2), nn.Linear(3, 2)

    def loader(weights):
        for name, tensor in weights:
            generator.get_parameter(name).data.copy_(tensor)

    publisher = published(within_policy(trainer))
    handles = [publisher.handle]
    sw.Subscriber(handles, generator, loader=loader, rename=without_prefix).pull().get()
    assert_same(memory_of(generator), memory_of(trainer))
    with pytest.raises(sw.PlanError, match="both 'policy.weight' and 'critic.weight'"):
        sw.Subscriber(handles, generator, loader=loader, rename=lambda name: name.split(".")[1])


@pytest.mark.parametrize(
    "rename, kind, words",
    [
        (lambda name: "x", sw.PlanError, "'x'.*both 'a' and 'b'"),
        ({"a": "x", "b": "y"}.get, sw.PlanError, "'y'.*no destination reads it.*call it 'b'"),
        ({"b": "x"}.get, sw.PlanError, r"'x'.*make them agree \(the sources call it 'b'\)"),
        ({}.get, sw.PlanError, r"'x'.*no source offers it.*a \(dropped by rename\)"),
        ({}.__getitem__, sw.ActorError, "KeyError"),
        (len, sw.ActorError, "rename gave a int"),
    ],
)
def test_errors_name_both_sides(rename, kind, words):
    publisher = published({"a": torch.ones(2), "b": torch.ones(3)})
    subscriber = sw.Subscriber([publisher.handle], {"x": torch.zeros(2)}, rename=rename)
    for _ in range(2):
        with pytest.raises(kind, match=words):
            subscriber.pull().get()


def test_the_constructor_waits_for_no_source():
    live = {"x": torch.zeros(2)}
    with published({"policy.x": torch.ones(2)}) as any_publisher:
        address = repr(any_publisher.handle).split()[-1].rstrip(">")
    handle = sw.PublisherHandle.named(address, "late")
    available = sw.Subscriber([handle], live, rename=without_prefix).available()
    pulled = sw.Subscriber([handle], live, rename=without_prefix).pull()
    gc.collect()
    with published({"policy.x": torch.ones(2)}, name="late"):
        assert available.get(30) == pulled.get(30) == 1
    assert live["x"].tolist() == [1, 1]


def test_a_method_of_its_owner_does_not_keep_a_subscriber():
    class Engine:
        def rename(self, name):
            return name

    publisher, engine = published({"x": torch.ones(2)}), Engine()
    engine.subscriber = sw.Subscriber(
        [publisher.handle], {"x": torch.ones(2)}, rename=engine.rename
    )
    weak = weakref.ref(engine)
    del engine
    gc.collect()
    assert weak() is None
