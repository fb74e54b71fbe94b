"""After a pull, a module must be as `load_state_dict(trainer.state_dict())` would leave it."""

import asyncio
import copy
import gc
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import shardwire as sw


def assert_same(first, second):
    assert type(first) is type(second)
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same(first[key], second[key])
    elif isinstance(first, list | tuple):
        assert_same(dict(enumerate(first)), dict(enumerate(second)))
    elif isinstance(first, Wrapped | Quantised):
        assert_same(vars(first), vars(second))
    elif isinstance(first, torch.Tensor):
        assert first.dtype == second.dtype
        assert torch.equal(*(one.to_dense() if one.is_sparse else one for one in (first, second)))
    else:
        assert np.array_equal(first, second)


def memory_of(module):
    """Unlike a state dict, this passes through no hook."""
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    return tensors, [getattr(part, "state", None) for part in module.modules()]


def pull(subscriber):
    return subscriber.pull().get()


def stage_and_commit(subscriber):
    subscriber.stage().get()
    return subscriber.commit()


def pull_unawaited(subscriber):
    before, deadline = subscriber.version, time.monotonic() + 60
    subscriber.pull()
    while subscriber.version in (None, before) and time.monotonic() < deadline:
        time.sleep(0.001)
    return subscriber.version


@pytest.fixture(
    params=[(False, pull), (True, stage_and_commit), (True, pull_unawaited)],
    ids=["zero_copy", "staged", "unawaited"],
)
def follows(request):
    """Checks a generator against `load_state_dict`, after each of some changes to the trainer."""
    snapshot, fetch = request.param

    def check(trainer, make, changes=(step, step), **options):
        generator, reference = make(), make()
        with (
            sw.Publisher(trainer, snapshot=snapshot) as publisher,
            sw.Subscriber([publisher.handle], generator, **options) as subscriber,
        ):
            for version, change in enumerate(changes):
                publisher.retract()
                change(trainer)
                publisher.publish(version)
                assert fetch(subscriber) == subscriber.verify().get() == version
                reference.load_state_dict(copy.deepcopy(trainer.state_dict()))
                assert_same(memory_of(generator), memory_of(reference))
        return generator

    return check


def step(module):
    with torch.no_grad():
        for one in module.parameters():
            one.copy_(torch.randn(one.shape))


def beside_a_plain_layer(make):
    return lambda: nn.Sequential(nn.Linear(2, 2), nn.Sequential(make()))


class Fused(nn.Module):
    def __init__(self, splits=True):
        super().__init__()
        self.qk = nn.Parameter(torch.zeros(4, 3))
        self.register_load_state_dict_pre_hook(Fused.join)
        if splits:
            self.register_state_dict_post_hook(Fused.split)

    def split(self, state, prefix, _):
        state[prefix + "q"], state[prefix + "k"] = state.pop(prefix + "qk").clone().chunk(2)

    def join(self, state, prefix, *_):
        state[prefix + "qk"] = torch.cat([state.pop(prefix + "q"), state.pop(prefix + "k")])


class Transposed(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "weight"] = state[prefix + "weight"].t()

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = state[prefix + "weight"].t()
        super()._load_from_state_dict(state, prefix, *rest)


class Averaging(nn.Linear):
    """It needs its old values, the source's precision, and a state dict that it may change."""

    def __init__(self):
        super().__init__(8, 8, bias=False, dtype=torch.bfloat16)
        nn.init.ones_(self.weight)

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"].mul_(0.3).add_(self.weight.detach(), alpha=0.7)
        super()._load_from_state_dict(state, prefix, *rest)


class Deriving(nn.Linear):
    def __init__(self, replaces=False):
        super().__init__(3, 3)
        self.replaces = replaces
        self.register_load_state_dict_post_hook(Deriving.derive)

    def derive(self, _):
        self.state = self.weight.detach().sum()
        if self.replaces:
            self.weight.data = self.weight.data.flip(0)
        else:
            self.weight.data.mul_(2)


class Renaming(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def load_state_dict(self, state):
        return super().load_state_dict({key.removeprefix("0."): one for key, one in state.items()})


class Stateful(nn.Linear):
    def __init__(self, state=None):
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class Wrapped(torch.Tensor):
    """As FP8 training keeps a full-precision weight."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        return cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype)

    def __init__(self, held):
        self.held = held

    @classmethod
    def __torch_dispatch__(cls, operation, _, args=(), kwargs=None):
        result = operation(*tree_map_only(cls, lambda one: one.held, args), **(kwargs or {}))
        return cls(result) if operation.__name__.startswith(("detach", "clone", "view")) else result


class Quantised(torch.Tensor):
    """Its inner tensor has its shape and dtype, and other values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=codes.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_dispatch__(cls, operation, _, args=(), kwargs=None):
        first = args[0]
        if operation.__name__.startswith(("detach", "clone")):
            return cls(operation(first.codes), operation(first.scale))
        if operation is torch.ops.aten.copy_.default and isinstance(first, cls):
            source = args[1]
            first.scale.copy_(source.scale if isinstance(source, cls) else source.std())
            first.codes.copy_(source.codes if isinstance(source, cls) else source // first.scale)
            return first
        values = tree_map_only(cls, lambda one: one.codes * one.scale, args)
        return operation(*values, **(kwargs or {}))


def plain():
    return nn.Linear(3, 3)


def wrapped():
    made = plain()
    made.weight = nn.Parameter(Wrapped(made.weight.data))
    return made


def quantised():
    made = plain()
    made.weight = nn.Parameter(Quantised(torch.ones(3, 3), torch.tensor(1.0)))
    return made


def unfused():
    return nn.ParameterDict({"q": torch.ones(2, 3), "k": torch.ones(2, 3)})


def sparse():
    made = plain()
    made.register_buffer("mask", torch.randn(3, 3).relu().to_sparse())
    return made


@pytest.mark.parametrize(
    "trainer, generator",
    [
        (Fused, Fused),
        (unfused, lambda: Fused(splits=False)),
        (Transposed, Transposed),
        (plain, Transposed),
        (lambda: nn.Linear(8, 8, bias=False), Averaging),
        (plain, Deriving),
        (plain, lambda: Deriving(replaces=True)),
        (wrapped, plain),
        (plain, wrapped),
        (quantised, plain),
        (plain, quantised),
        (quantised, quantised),
        (sparse, sparse),
        (plain, lambda: nn.LazyLinear(3)),
        (lambda: nn.utils.spectral_norm(plain()), lambda: nn.utils.spectral_norm(plain())),
    ],
)
def test_hooks_overrides_and_subclasses(follows, trainer, generator):
    follows(beside_a_plain_layer(trainer)(), beside_a_plain_layer(generator))


def test_an_override_of_load_state_dict(follows):
    follows(nn.Sequential(plain()), Renaming)


@pytest.mark.parametrize("order", [1, -1])
def test_a_tie_between_a_hooked_and_a_plain_module(follows, order):
    def tied(other):
        first, second = plain(), other()
        second.weight = first.weight
        return nn.Sequential(*[first, second][::order])

    follows(tied(plain), lambda: tied(Transposed))


def test_extra_state_of_any_kind_and_size(follows):
    states = [
        torch.tensor(0.125),
        torch.arange(5),
        torch.empty(0, dtype=torch.uint8),
        {"step": 3, "history": [torch.randn(3, dtype=torch.bfloat16), "text"]},
        {"step": 4, "history": [torch.randn(3000), np.arange(3)]},
        None,
        [torch.ones(2), torch.ones(3)],
        np.ones(2),
        torch.ones(2, dtype=torch.complex128),
        torch.ones(2, 2, dtype=torch.float16),
    ]
    make = beside_a_plain_layer(lambda: Stateful(torch.tensor(1.0)))
    changes = [lambda one, state=state: setattr(one[1][0], "state", state) for state in states]
    follows(make(), make, changes)


def test_a_buffer_that_loading_resizes(follows):
    def make():
        return torch.ao.quantization.PerChannelMinMaxObserver()

    follows(make(), make, [lambda one: None, *[lambda one: one(torch.randn(5, 2))] * 2])


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_module():
    trainer, generator = (
        torch.ao.quantization.quantize_dynamic(nn.Sequential(plain())) for _ in range(2)
    )
    with sw.Publisher(trainer, snapshot=True) as publisher:
        publisher.publish(1)
        subscriber = sw.Subscriber([publisher.handle], generator)
        assert pull(subscriber) == subscriber.verify().get()
    assert torch.equal(generator(torch.eye(3)), trainer(torch.eye(3)))


def published(weights, version=1, **options):
    publisher = sw.Publisher(weights, **{"snapshot": True, **options})
    publisher.publish(version)
    return publisher


def test_extra_state_on_one_side_is_refused_unless_it_is_ignored():
    for trainer, generator in (Stateful("a"), nn.Linear(2, 2)), (nn.Linear(2, 2), Stateful("b")):
        publisher = published(trainer)
        subscriber = sw.Subscriber([publisher.handle], generator)
        with pytest.raises(sw.PlanError, match="'_extra_state'.*ignore"):
            pull(subscriber)
        assert subscriber.version is None
        pull(sw.Subscriber([publisher.handle], generator, ignore=["_extra_state"]))
        assert torch.equal(generator.weight, trainer.weight)
    assert generator.state == "b"


def test_ranks_that_resize_their_extra_state_one_after_another():
    trainers, generator = [Stateful({"scale": torch.ones(1)}) for _ in range(2)], Stateful()
    trainers[1].load_state_dict(trainers[0].state_dict())
    publishers = [published(one, replicated=["weight", "bias"]) for one in trainers]
    subscriber = sw.Subscriber([one.handle for one in publishers], generator)
    pull(subscriber)
    pending = subscriber.pull(2)
    for trainer, publisher in zip(trainers, publishers, strict=True):
        trainer.state = {"scale": torch.arange(2000)}
        publisher.publish(2)
        time.sleep(0.1)
    assert pending.get() == 2
    assert_same(generator.state, trainers[0].state)


def test_the_weights_keep_their_version_while_other_shapes_are_staged():
    trainer, generator = Stateful(torch.ones(1)), Stateful()
    publisher = published(trainer)
    subscriber = sw.Subscriber([publisher.handle], generator)
    pull(subscriber)
    trainer.state = torch.ones(2)
    publisher.publish(2)
    assert subscriber.available(newer_than=1).get() == subscriber.stage().get() == 2
    assert (subscriber.version, len(generator.state)) == (1, 1)
    assert (subscriber.commit(), subscriber.version, len(generator.state)) == (2, 2, 2)


def test_a_pull_that_stages_can_time_out_be_awaited_and_be_closed():
    publisher = published(Stateful(1))
    subscriber = sw.Subscriber([publisher.handle], Stateful())
    with pytest.raises(sw.DeadlineError):
        subscriber.pull(2, timeout=0.05).get()
    with pytest.raises(sw.DeadlineError):
        subscriber.pull(2).get(0.05)

    async def wait():
        return await subscriber.pull()

    assert asyncio.run(wait()) == 1
    waiting = [subscriber.pull(2), subscriber.pull(3), subscriber.available(newer_than=1)]
    subscriber.close()
    for one in waiting:
        with pytest.raises(sw.CancelledError):
            one.get()


def test_what_load_state_dict_refuses_is_a_plan_error():
    publisher = published(nn.Sequential(nn.Linear(3, 3, bias=False)))
    subscriber = sw.Subscriber([publisher.handle], nn.Sequential(Transposed()))
    with pytest.raises(sw.PlanError, match="'0.bias'.*Missing") as caught:
        pull(subscriber)
    assert caught.value.tensor == "0.bias" and subscriber.version is None


@pytest.mark.filterwarnings("ignore:.*meta")
def test_loading_into_the_meta_device_is_refused():
    publisher = published(unfused())
    with pytest.raises(sw.PlanError, match="'qk'.*meta"):
        pull(sw.Subscriber([publisher.handle], Fused(splits=False).to("meta")))


def test_a_hook_that_comes_after_the_subscriber_is_not_passed_over():
    publisher, generator = published(plain()), plain()
    subscriber = sw.Subscriber([publisher.handle], generator)
    generator.register_load_state_dict_post_hook(lambda *_: None)
    with pytest.raises(sw.PlanError, match="load hook"):
        pull(subscriber)


@pytest.mark.parametrize("fetch", [pull, stage_and_commit])
@pytest.mark.parametrize("make", [Transposed, quantised, lambda: Deriving(replaces=True)])
def test_loaded_weights_that_were_wiped_are_noticed_and_repaired(make, fetch):
    publisher, generator, seen = published(plain()), make(), []
    subscriber = sw.Subscriber([publisher.handle], generator, hook=seen.append, hook_changes=[])
    fetch(subscriber)
    expected = torch.empty(3, 3).copy_(generator.weight.detach())
    fetch(subscriber)
    assert seen == [1] and subscriber.verify().get() == 1
    getattr(generator.weight, "codes", generator.weight).data[1, 2] = 99
    assert fetch(subscriber) == 1 and seen == [1, 1]
    assert torch.equal(torch.empty(3, 3).copy_(generator.weight.detach()), expected)
    getattr(generator.weight, "codes", generator.weight).data[1, 2] = 99
    with pytest.raises(sw.MismatchError) as caught:
        subscriber.verify().get()
    assert caught.value.tensors == ["weight"]


def test_inference_tensors_are_loaded():
    trainer = plain()
    publisher = published(trainer)
    with torch.inference_mode():
        generator = nn.Sequential(Transposed())[0]
        pull(sw.Subscriber([publisher.handle], generator))
    assert torch.equal(generator.weight, trainer.weight.t())


@pytest.mark.parametrize("snapshot", [False, True])
def test_wrapper_subclasses_in_dicts(snapshot):
    trainer, generator, reference = quantised(), wrapped(), wrapped()
    publisher = sw.Publisher(trainer.state_dict(), snapshot=snapshot)
    subscriber = sw.Subscriber([publisher.handle], generator.state_dict())
    step(trainer)
    publisher.publish(1)
    pull(subscriber)
    reference.load_state_dict(trainer.state_dict())
    assert_same(memory_of(generator), memory_of(reference))


def test_a_subclass_that_only_wraps_is_published_with_no_copy():
    from shardwire._state_values import inner_tensor

    weight = wrapped().weight
    assert inner_tensor(weight).data_ptr() == weight.held.data_ptr()
    assert inner_tensor(quantised().weight) is None


@pytest.mark.parametrize("fetch", [pull, stage_and_commit, pull_unawaited])
@pytest.mark.parametrize(
    "weights_of",
    [
        lambda module: module,
        lambda module: module.state_dict(),
        lambda module: module.named_parameters,
        lambda module: {
            "weight": [sw.LocalShard(module.weight[i : i + 1], (3, 3), (i, 0)) for i in range(3)],
            "bias": module.bias,
        },
    ],
)
def test_a_pull_raises_the_version_counters_before_the_hook(weights_of, fetch):
    publisher, generator, seen = published(plain()), plain(), []
    with torch.no_grad():
        weights = weights_of(generator)
    before = generator.weight._version
    subscriber = sw.Subscriber(
        [publisher.handle], weights, hook=lambda _: seen.append(generator.weight._version)
    )
    loss = generator(torch.ones(3, requires_grad=True)).sum()
    fetch(subscriber)
    assert seen[0] > before
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_failed_pull_raises_the_version_counters():
    publisher, generator = published(plain()), plain()
    subscriber, before = sw.Subscriber([publisher.handle], generator), generator.weight._version
    with pytest.raises(sw.DeadlineError):
        subscriber.pull(2, timeout=0.01).get()
    assert generator.weight._version > before


def test_storage_that_moves_is_noticed_though_nobody_takes_the_result():
    publisher, generator = sw.Publisher(plain(), snapshot=True), plain()
    subscriber = sw.Subscriber([publisher.handle], generator)
    pending = subscriber.pull(1)
    generator.bias.data = torch.zeros(3)
    publisher.publish(1)
    while not pending.done():
        time.sleep(0.001)
    assert subscriber.version is None


def test_a_hook_runs_though_the_subscriber_was_dropped_and_then_lets_it_go():
    publisher, generator, has_run = sw.Publisher(plain(), snapshot=True), plain(), threading.Event()
    generator.subscriber = sw.Subscriber(
        [publisher.handle], generator, hook=lambda _: has_run.set()
    )
    generator.subscriber.pull(1)
    weak = weakref.ref(generator)
    del generator
    gc.collect()
    publisher.publish(1)
    assert has_run.wait(60)
    for _ in range(100):
        if gc.collect() >= 0 and weak() is None:
            return
        time.sleep(0.02)
    pytest.fail("the subscriber and its module were never collected")


@pytest.mark.parametrize("change", [{"w": torch.zeros(2)}, {"v": torch.zeros(2)}])
def test_a_tensor_that_is_put_into_a_dict_is_seen(change):
    source, target = {"w": torch.ones(2)}, {"w": torch.zeros(2)}
    publisher = published(source)
    subscriber = sw.Subscriber([publisher.handle], target)
    for weights, use in (target, subscriber.pull), (source, lambda: publisher.publish(2)):
        weights.update(change)
        with pytest.raises(sw.PlanError, match=f"'{next(iter(change))}'.*(replaced|added)"):
            use()


@pytest.mark.parametrize("snapshot", [False, True])
@pytest.mark.parametrize("library", [torch, np])
def test_a_stream_is_published_as_it_was_yielded(library, snapshot):
    base, scratch = library.zeros(3), library.zeros(4)

    def stream():
        base[:] += 1
        yield from [("merged", base), ("tied", base)]
        base[:] -= 1
        for value in 5, 6:
            scratch[:] = value
            yield f"gathered{value}", sw.LocalShard(scratch, [4], [0])

    target = {name: library.zeros(4) for name in ("gathered5", "gathered6")}
    target["merged"] = target["tied"] = library.zeros(3)
    publisher = published(stream, snapshot=snapshot)
    pull(sw.Subscriber([publisher.handle], target))
    assert [float(one.mean()) for one in target.values()] == [5, 6, 1, 1]
    with pytest.raises(sw.ArgumentError, match="'merged'.*pass the function"):
        sw.Publisher(stream(), snapshot=snapshot)


def test_an_iterator_that_changes_nothing_follows_its_tensors():
    trainer, generator = plain(), plain()
    publisher = sw.Publisher((pair for pair in trainer.named_parameters()), snapshot=True)
    step(trainer)
    publisher.publish(1)
    pull(sw.Subscriber([publisher.handle], generator))
    assert torch.equal(generator.weight, trainer.weight)
