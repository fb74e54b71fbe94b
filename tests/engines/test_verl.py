"""The checkpoint engine, between verl's own workers on Ray."""

import itertools
import os
import tempfile
from unittest import mock

import pytest
import ray
import torch
import transformers
from characters import save_tokenizer

STEPS = itertools.count()
ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": "verl_cpu",
    "VERL_PLATFORM": "cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # The name under which the FSDP engine is registered.
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    config = transformers.Qwen3MoeConfig(
        vocab_size=2049,
        hidden_size=128,
        moe_intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=3,
        num_experts_per_tok=2,
        tie_word_embeddings=True,
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
    save_tokenizer(folder)
    # The paths of Ray's sockets must be short.
    with mock.patch.dict(os.environ, ENVIRONMENT), tempfile.TemporaryDirectory() as scratch:
        import verl_job

        ray.init(
            address="local",
            num_cpus=4,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _temp_dir=scratch,
        )
        try:
            yield verl_job.start(folder)
        finally:
            ray.shutdown()


@pytest.fixture
def manager(job):
    job.actor_wg.export_by(None)
    return job


def update(manager, may_gather=True):
    """Every replica must get exactly what verl exports."""
    expected, step = manager.actor_wg.exported()[0], next(STEPS)
    manager.actor_wg.allow_gathering(may_gather)
    try:
        manager.update_weights(step)
    finally:
        manager.actor_wg.allow_gathering(True)
    for replica in manager.replicas:
        assert replica.received() == {"step": step, "tensors": expected}
    return dict(expected)


def train(manager, may_gather=True):
    """Gives the names that each of several steps has changed."""
    versions = [update(manager, may_gather)]
    for _ in range(2):
        manager.actor_wg.step()
        versions.append(update(manager, may_gather))
    return {name for name in versions[0] if len({one[name][2] for one in versions}) == 3}


def test_fsdp2_shards_arrive_as_verl_exports_them_with_nothing_gathered(manager):
    changed = train(manager, may_gather=False)
    assert {"lm_head.weight", "model.layers.1.mlp.experts.2.up_proj.weight"} <= changed


def test_tensors_that_another_engine_has_gathered_arrive(manager):
    manager.actor_wg.export_by(
        lambda _, tensors: ((name, -one.bfloat16()) for name, one in tensors)
    )
    assert "model.embed_tokens.weight" in train(manager)


def test_odd_tensors_arrive_and_small_ones_are_the_first_ranks(manager):
    def export(rank, _):
        yield "scalar", torch.tensor(rank + 7)
        yield "one row", torch.arange(1 << 19).view(1, -1)
        yield "transposed", torch.arange(1001 * 300.0).view(300, 1001).T
        yield "fp8", torch.arange(16.0).to(torch.float8_e4m3fn)
        reused = torch.empty(200_000)
        for number in range(3):
            yield f"reused.{number}", reused.fill_(number)

    manager.actor_wg.export_by(export)
    assert len(update(manager)) == 7


def test_a_trainer_keeps_only_a_few_buckets_of_gathered_tensors(manager):
    manager.actor_wg.export_by(lambda *_: ((f"w{i}", torch.full([1 << 20], i)) for i in range(48)))
    update(manager)
    # Each rank's share of all the tensors is 192 MiB.
    assert max(manager.actor_wg.growth_of_memory()) < 32 << 20


def test_replicas_leave_and_join(manager):
    absent = manager.replicas[0]
    update(manager)
    before = absent.received()
    manager.remove_replicas([absent])
    manager.actor_wg.step()
    update(manager)
    assert absent.received() == before
    manager.add_replicas([absent])
    update(manager)


def refused(rank, _):
    for name in "first", "refused", "third", "fourth", "fifth":
        yield name, torch.zeros(1 << 18)


def broken(rank, _):
    for number in range(4):
        yield f"w{number}", torch.zeros(1 << 18)
    if rank == 1:
        raise RuntimeError("the export has failed")


def unequal(rank, _):
    for number in range(2 + rank):
        yield f"w{number}", torch.zeros(4)


@pytest.mark.parametrize(
    "export, cause",
    [
        (refused, "has refused a tensor"),
        (broken, "export has failed"),
        (unequal, "different tensors"),
    ],
)
def test_a_failure_ends_the_update_in_every_worker_and_the_next_one_works(manager, export, cause):
    update(manager)
    before = [one.received() for one in manager.replicas]
    manager.actor_wg.export_by(export)
    with mock.patch("ray.get", wraps=ray.get) as get, pytest.raises(ray.exceptions.RayTaskError):
        manager.update_weights(next(STEPS))
    errors = []
    for call in get.call_args.args[0]:
        with pytest.raises(ray.exceptions.RayTaskError) as raised:
            ray.get(call, timeout=100)  # A worker that waited for its deadline would take 300 s.
        errors.append(str(raised.value))
    assert len(errors) == 4 and any(cause in one for one in errors)
    assert [one.received() for one in manager.replicas] == before
    manager.actor_wg.export_by(None)
    update(manager)


def test_merged_lora_arrives(manager):
    """It is the last test, since it replaces the model."""
    manager.actor_wg.use_merged_lora()
    layers = [f"model.layers.{number}.self_attn" for number in range(2)]
    assert train(manager) == {f"{one}.{kind}_proj.weight" for one in layers for kind in "qo"}
