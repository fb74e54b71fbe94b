"""Quantising at the shards, against the formats' own libraries, and deltas."""

import contextlib

import pytest
import torch
from quantisers import REFERENCES, assert_same_bits, quantised_state
from torch import nn

import shardwire as sw


@contextlib.contextmanager
def cut_trainers(state, row, column, **options):
    """Four publishers, whose shards of each matrix meet at that element."""
    with contextlib.ExitStack() as stack:
        publishers = []
        for rows in (slice(0, row), slice(row, None)):
            for columns in (slice(0, column), slice(column, None)):
                shards = {
                    name: sw.LocalShard(one[rows, columns], one.shape, (rows.start, columns.start))
                    for name, one in state.items()
                }
                made = sw.Publisher(shards, snapshot=False, **options)
                publishers.append(stack.enter_context(made))
                made.publish(1)
        yield [one.handle for one in publishers]


def awkward_matrix(seed, dtype):
    """Its blocks differ much in size, and some are all zeros, of both signs, or tiny."""
    torch.manual_seed(seed)
    sizes = 2.0 ** torch.randint(-12, 6, (256, 24)).repeat_interleave(16, 1)
    matrix = torch.randn(256, 384) * sizes * (seed + 1)
    matrix[128:, 256:] = 0
    matrix[200:, 256:] = -0.0
    matrix[7] = 0
    matrix[8] *= 1e-30
    matrix[9] = torch.arange(384) / 32 - 6  # Ties in every format.
    return matrix.to(dtype)


def attention(dtype):
    return {f"attn.{one}_proj.weight": awkward_matrix(i, dtype) for i, one in enumerate("qkvo")}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
@pytest.mark.parametrize("format", REFERENCES)
def test_each_format_has_the_bits_of_its_reference(format, dtype):
    state = attention(dtype)
    wanted = quantised_state(state, format)
    live = {name: torch.zeros_like(one) for name, one in wanted.items()}
    quantize = {"*.weight": format}
    with cut_trainers(state, 100, 171) as sources:
        with sw.Subscriber(sources, live, quantize=quantize) as subscriber:
            subscriber.pull().get()
            assert_same_bits(live, wanted)
            share = 0.3 if "fp4" in format else 0.55
            assert subscriber.last_pull["wire_bytes"] <= share * 2 * 4 * 256 * 384
        assert_same_bits(dict(sw.stream(sources, quantize=quantize)), wanted)
        listed = sw.list_offered(sources, quantize=quantize)
        assert {name: shape for name, _, shape in listed} == {k: v.shape for k, v in live.items()}


def test_fused_says_which_layers_share_a_scale():
    state = attention(torch.bfloat16)
    with cut_trainers(state, 100, 171) as sources:
        for fused, different in [(None, 2), ([], 4), ([("q_proj", "o_proj")], 3)]:
            got = sw.stream(sources, quantize={"*": "fp8_tensor"}, fused=fused)
            assert len({float(one) for name, one in got if "scale" in name}) == different


class Fp8Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(256, 384, dtype=torch.float8_e4m3fn), False)
        self.register_buffer("weight_scale_inv", torch.zeros(2, 3))


@pytest.fixture
def half_quantised():
    """A model, its sources, and what it should come to hold."""
    state = {f"{i}.weight": awkward_matrix(i, torch.bfloat16) for i in range(2)}
    model = nn.Sequential(Fp8Linear(), nn.Linear(384, 256, bias=False, dtype=torch.bfloat16))
    with cut_trainers(state, 1, 383) as sources:
        yield model, sources, state | quantised_state({"0.weight": state["0.weight"]}, "fp8_block")


def test_only_the_layers_of_a_module_that_hold_codes_are_quantised(half_quantised):
    model, sources, wanted = half_quantised
    with sw.Subscriber(sources, model, quantize={"*.weight": "fp8_block"}) as subscriber:
        subscriber.pull().get()
    assert_same_bits(model.state_dict(), wanted)


def test_so_are_those_into_which_a_loader_copies_codes(half_quantised):
    model, sources, wanted = half_quantised

    def loader(pairs):
        for name, tensor in pairs:
            if name in wanted:
                model.state_dict()[name].copy_(tensor)

    with sw.Subscriber(sources, model, loader=loader, quantize={"*": "fp8_block"}) as subscriber:
        subscriber.pull().get()
    assert_same_bits(model.state_dict(), wanted)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("format", REFERENCES)
def test_a_value_that_is_not_finite_names_its_tensor(format, value):
    state = attention(torch.bfloat16)
    state["attn.o_proj.weight"][255, 383] = value
    with cut_trainers(state, 100, 171) as sources, pytest.raises(sw.ArgumentError) as caught:
        dict(sw.stream(sources, quantize={"*": format}))
    assert "'attn.o_proj.weight'" in str(caught.value) and "NaN" in str(caught.value)


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"quantize": {"*": "fp8"}}, sw.ArgumentError, "fp8_block"),
        ({"quantize": "fp8_block"}, TypeError, "maps globs"),
        (
            {"quantize": {"*": "nvfp4"}, "fused": ["w1", "w3"]},
            TypeError,
            "a list of groups of names",
        ),
        ({}, sw.PlanError, "quantize"),
    ],
)
def test_a_mistake_says_how_to_mend_it(options, error, words):
    state = {"a.weight": awkward_matrix(0, torch.float32)}
    live = {"a.weight": quantised_state(state, "fp8_block")["a.weight"]}
    with cut_trainers(state, 1, 1) as sources, pytest.raises(error, match=words):
        sw.Subscriber(sources, live, **options).pull().get()


@pytest.mark.parametrize("snapshot", [False, True])
def test_one_changed_element_in_a_hundred_takes_a_sixtieth_of_the_bytes(snapshot):
    torch.manual_seed(0)
    words = torch.randint(-(2**15), 2**15, (2048, 2048), dtype=torch.int16)  # NaNs too.
    live = torch.zeros(2048, 1024, dtype=torch.bfloat16)
    shard = sw.LocalShard(live, words.shape, (0, 1024))
    with (
        sw.Publisher({"w": words.view(torch.bfloat16)}, snapshot=snapshot, deltas=True) as trainer,
        sw.Subscriber([trainer.handle], {"w": shard}) as subscriber,
    ):
        for version in range(4):
            trainer.retract()
            is_changed = torch.rand(words.shape) < 0.01
            words[is_changed] = torch.randint_like(words[is_changed], -(2**15), 2**15)
            words[0, -1] = -(2**15) * (version % 2)  # The two zeros.
            trainer.publish(version)
            if version % 2:
                subscriber.pull().get()
            else:
                subscriber.stage().get()
                subscriber.commit()
            assert torch.equal(live.view(torch.int16), words[:, 1024:])
            report = subscriber.last_pull
            assert report["patched_bytes"] == (live.nbytes if version else 0)
            assert report["wire_bytes"] <= live.nbytes / (60 if version else 1)
