"""What a traced loader leaves in a model must equal what running it on real tensors does."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fused_llama import FusedLlama
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import shardwire as sw


def pulled(sources, live, loader, **options):
    with sw.Publisher(sources, snapshot=False) as publisher:
        publisher.publish(1)
        sw.Subscriber([publisher.handle], live, loader=loader, **options).pull().get()
    return live


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("rank, size", [(0, 1), (1, 2), (0, 4), (3, 4)])
def test_a_fused_sharded_llama_needs_no_table(rank, size, tied):
    config = LlamaConfig(
        vocab_size=101,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
    )
    trainer = LlamaForCausalLM(config)
    expected, traced = (FusedLlama(config, torch.bfloat16, rank, size) for _ in range(2))
    expected.load_weights(trainer.state_dict().items())
    pulled(trainer, traced, traced.load_weights)
    for name, tensor in expected.state_dict().items():
        assert torch.equal(traced.state_dict()[name], tensor), name


def random_step(chance, shape):
    dim = chance.randrange(len(shape))
    size = shape[dim]
    start = chance.randrange(size)
    count = math.prod(shape)
    first = chance.choice([one for one in range(1, count + 1) if count % one == 0])
    second = chance.choice([one for one in range(1, count + 1) if count // first % one == 0])
    order = chance.sample(range(len(shape)), len(shape))
    step = chance.choice([1, 1, 2])
    return chance.choice(
        [
            lambda x: x.narrow(dim, start, size - start),
            lambda x: x[(slice(None),) * dim + (slice(start, None, step),)],
            lambda x: x.permute(order),
            lambda x: x.transpose(0, -1).contiguous(),
            lambda x: x.reshape(first, second, -1),
            lambda x: x.reshape(first, -1).t(),
            lambda x: x.flatten(),
            lambda x: x.chunk(2, dim)[-1],
            lambda x: x.unsqueeze(0).unbind(dim + 1)[start],
            lambda x: x[None].select(dim + 1, -1),
            lambda x: torch.cat([x.narrow(dim, start, size - start), x], dim),
            lambda x: torch.stack([x, x.clone()], -1).squeeze(),
            lambda x: x.repeat_interleave(2, dim),
            lambda x: x.repeat(2, *[1] * x.ndim),
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_random_chains_of_views(seed):
    chance = random.Random(seed)
    sources, chains, expected = {}, {}, {}
    for name in map(str, range(50)):
        shape = [chance.choice([1, 2, 3, 4, 6]) for _ in range(chance.randint(1, 3))]
        tensor = sources[name] = torch.arange(math.prod(shape)).reshape(shape)
        chains[name] = []
        for _ in range(chance.randint(1, 6)):
            chains[name].append(random_step(chance, tensor.shape))
            tensor = chains[name][-1](tensor)
        expected[name] = tensor
    live = {
        name: torch.full(one.shape[::-1], -1).permute(*reversed(range(one.ndim)))
        for name, one in expected.items()
    }

    def load(weights):
        for name, tensor in weights:
            for step in chains[name]:
                tensor = step(tensor)
            live[name].copy_(tensor)

    pulled(sources, live, torch.inference_mode()(load) if seed % 2 else load)
    for name, tensor in expected.items():
        assert torch.equal(live[name], tensor), name


def test_load_state_dict_can_be_traced():
    trainer, generator = nn.Linear(3, 2), nn.Linear(3, 2).half()
    pulled(
        trainer,
        generator.named_parameters(),
        lambda weights: generator.load_state_dict(dict(weights)),
    )
    assert torch.equal(generator.weight, trainer.weight.half())


def test_a_buffer_that_only_the_loader_knows_is_watched():
    layer = nn.Module()
    layer.register_buffer("scale", torch.zeros(2), persistent=False)
    with sw.Publisher({"w": torch.ones(2)}, snapshot=True) as publisher:
        subscriber = sw.Subscriber(
            [publisher.handle], layer, loader=lambda given: layer.scale.copy_(next(given)[1])
        )
        layer.scale = torch.zeros(2)
        with pytest.raises(sw.PlanError, match="'scale'.*replaced"):
            subscriber.pull()


def assign_data(layer, tensor):
    layer.weight.data = tensor


def assign_parameter(layer, tensor):
    layer.weight = nn.Parameter(tensor)


def swallow(layer, tensor):
    try:
        tensor = tensor + 1
    except Exception:
        layer.weight.copy_(tensor)


@pytest.mark.parametrize(
    "load, words",
    [
        (lambda layer, x: layer.weight.copy_(x * 2), "aten.mul"),
        (lambda layer, x: layer.weight.add_(x), "aten.add_"),
        (lambda layer, x: layer.weight.copy_(x.zero_()), "aten.zero_"),
        (lambda layer, x: layer.weight.fill_(float(x[0, 0])), "_local_scalar_dense"),
        (lambda layer, x: layer.weight.fill_(x[0, 0].item() * 2), "aten.mul"),
        (lambda layer, x: setattr(layer, "scale", x[0, 0].item()), "keeping of a number"),
        (lambda layer, x: (layer.weight.clone(), layer.weight.copy_(x)), "about to load"),
        (lambda layer, x: layer.weight.copy_(torch.from_numpy(x.numpy())), "call of numpy"),
        (lambda layer, x: layer.weight.copy_(x.half()), "cast of it to torch.float16"),
        (lambda layer, x: layer.weight.copy_(torch.empty(2, 2).copy_(x)), "none of the weights"),
        (lambda layer, x: layer.weight.copy_(x).mul_(2), "aten.mul_.*parameter"),
        (lambda layer, x: layer.weight.copy_(x).abs().max(), "aten.abs.*parameter"),
        (lambda layer, x: layer.weight.copy_(torch.cat([x[:1], torch.ones(1, 2)])), "joining"),
        (lambda layer, x: layer.weight[0].copy_(x[0]), "unfilled"),
        (lambda layer, x: layer.weight.copy_(x).tolist(), "tolist on the parameter"),
        (lambda layer, x: ThreadPoolExecutor().submit(x.t).result(), "another thread"),
        (assign_data, r"assignment of it to \.data"),
        (assign_parameter, "unfilled|replaced"),
        (swallow, "aten.add"),
    ],
)
def test_what_cannot_be_traced_is_named(load, words):
    layer = nn.Linear(2, 2, bias=False)
    with pytest.raises(sw.PlanError, match=f"'weight'.*({words})"):
        pulled({"weight": torch.ones(2, 2)}, layer, lambda given: load(layer, next(given)[1]))


def test_tied_sources_in_one_place_fill_it_only_once():
    tied, live = torch.ones(2), torch.zeros(4)

    def load(weights):
        given = dict(weights)
        live[:2].copy_(given["w"])
        live[:2].view(1, 2).copy_(given["v"].view(1, 2))

    with pytest.raises(sw.PlanError, match="'live'.*unfilled"):
        pulled({"w": tied, "v": tied}, {"live": live}, load)


def test_skipped_sources_and_parameters_must_be_listed():
    layer = nn.Linear(2, 2)
    sources = {"w": torch.ones(2, 2), "rotary": torch.ones(1)}

    def load(weights):
        layer.weight.copy_(dict(weights)["w"])

    with pytest.raises(sw.PlanError, match="'bias'.*keep"):
        pulled(sources, layer, load, ignore=["rotary"])
    with pytest.raises(sw.PlanError, match="rotary"):
        pulled(sources, layer, load, keep=["bias"])
    assert pulled(sources, layer, load, ignore=["rotary"], keep=["bias"]).weight.sum() == 4


class Engine(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Parameter(torch.zeros(6, 4)), nn.Parameter(torch.zeros(1))
        self.first_row, self.cache = 0, None

    def load_weights(self, weights):
        given = dict(weights)
        self.table.data.fill_(-1)
        self.table.data[self.first_row :][:4].copy_(given["rows"].t())
        self.scale.data.fill_(given["scale"].item())
        self.cache = None


@pytest.fixture
def engine():
    """It has its `source`, `publisher` and `subscriber`."""
    made = Engine()
    made.source = {"rows": torch.arange(16.0).view(4, 4), "scale": torch.tensor(0.5)}
    with sw.Publisher(made.source, snapshot=True) as made.publisher:
        made.publisher.publish(1)
        made.subscriber = sw.Subscriber([made.publisher.handle], made, loader=made.load_weights)
        yield made


def assert_loaded(engine):
    expected = Engine()
    expected.load_weights(engine.source.items())
    assert torch.equal(engine.table, expected.table) and engine.scale == expected.scale


def test_all_that_a_loader_does_happens_at_each_version(engine):
    for version in 2, 3:
        engine.source["scale"].fill_(version)
        engine.source["rows"].normal_()
        engine.publisher.publish(version)
        engine.cache, before = "stale", engine.table._version
        if version == 2:
            engine.subscriber.pull().get()
        else:
            engine.table.data[4:] = 7
            engine.subscriber.invalidate()
            engine.subscriber.stage().get()
            engine.subscriber.commit()
        assert engine.cache is None and engine.table._version > before
        assert_loaded(engine)


def test_a_loader_that_changes_its_mapping_is_refused(engine):
    engine.first_row = 1
    with pytest.raises(sw.PlanError, match="'rows'.*no longer"):
        engine.subscriber.pull().get()
    assert engine.subscriber.version is None


@pytest.mark.parametrize("has_pulled", [False, True])
@pytest.mark.parametrize(
    "repack",
    [
        lambda table: setattr(table, "data", table.data.flip(0)),
        lambda table: setattr(table, "data", table.data.view(4, 6)),
        lambda table: table.detach().copy_(table.flip(0)),
    ],
)
def test_a_repacked_parameter_is_refused(engine, repack, has_pulled):
    if has_pulled:
        engine.subscriber.pull().get()
    with torch.no_grad():
        repack(engine.table)
    for _ in range(2):
        with pytest.raises(sw.PlanError, match="'table'.*(replaced|repacked)"):
            engine.subscriber.pull().get()
    assert engine.subscriber.version is None


def test_a_repack_that_no_counter_sees_is_refused_until_invalidate(engine):
    engine.subscriber.pull().get()
    engine.table.data.copy_(engine.table.data.flip(1))
    with pytest.raises(sw.PlanError, match="'table'.*repacked"):
        engine.subscriber.pull().get()
    engine.subscriber.invalidate()
    engine.subscriber.pull().get()
    assert_loaded(engine)


def test_a_wipe_is_no_repack(engine):
    engine.subscriber.pull().get()
    engine.table.data.zero_()
    engine.publisher.publish(2)
    engine.subscriber.pull().get()
    assert_loaded(engine)
