"""An engine with no checkpoint starts from a trainer, or from a running replica."""

import contextlib
import json
import threading

import bed
import pytest
import torch
from vllm_torch_cpu import let_worker_sleep

import shardwire as sw
from shardwire.integrations.vllm import offer_weights

# Its attention derives tensors from the weights, and the bed can repack its experts.
KIND = "deepseek_v3"
REPACKS = {"TEST_BED_REPACKS": "1"}


def loading(**source):
    return {"load_format": "shardwire", "model_loader_extra_config": source}


def only_config(folder, kind, **changes):
    bed.saved(folder, kind, **changes).joinpath("model.safetensors").unlink()
    return folder


def start(folder, **options):
    with bed.offline(folder, **options):
        pass


def error_against(engine, model):
    return bed.logprob_error(engine, lambda tokens: bed.logprobs_of(model, tokens))


def versions(engine):
    return [one["version"] for one in bed.statuses(engine)]


@contextlib.contextmanager
def published(version, kind=KIND, **changes):
    """Each version has weights of its own."""
    model = bed.tiny_model(kind, seed=version, **changes)
    with sw.Publisher(model, snapshot=False) as publisher:
        publisher.publish(version)
        yield model, publisher.handle


def update(engine, version, kind=KIND, **changes):
    with published(version, kind, **changes) as (model, handle):
        bed.connect(engine, [handle])
        bed.update(engine, version)
    return model


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return only_config(tmp_path_factory.mktemp("bare"), KIND)


@pytest.fixture(scope="module")
def server(bare, tmp_path_factory):
    """It is itself a copy of an engine that has loaded a checkpoint, and that has ended since."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv(*next(iter(REPACKS.items())))
        with bed.offline(bed.saved(tmp_path_factory.mktemp("full"), KIND)) as first:
            url = stack.enter_context(bed.served(bare, **loading(replica=offer_weights(first))))
        patch.undo()
        assert error_against(url, bed.tiny_model(KIND, seed=99)) < 1e-4
        assert versions(url) == [None]
        yield url


@pytest.fixture
def repacking(monkeypatch):
    monkeypatch.setenv(*next(iter(REPACKS.items())))


def test_a_replica_starts_from_a_url_and_goes_on_alone(server, bare, repacking):
    first = update(server, 1)
    with bed.offline(bare, **loading(replica=server)) as llm:
        assert error_against(llm, first) < 1e-4 and versions(llm) == [1]
        assert error_against(llm, second := update(llm, 2)) < 1e-4
        assert error_against(server, first) < 1e-4 < 0.01 < error_against(server, second)

        third = update(server, 3)
        llm.collective_rpc("reload_weights")
        assert error_against(llm, third) < 1e-4 and versions(llm) == [3]


def test_a_replica_of_another_kernel_format_is_refused(server, bare):
    with pytest.raises(sw.PlanError, match=r"experts.* computes other values"):
        start(bare, **loading(replica=server))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "bfloat16"}, "dtype is torch.float32 in the running replica and torch.bfloat16"),
        ({"hf_overrides": {"rms_norm_eps": 0.5}}, "rms_norm_eps is 1e-06 in the running replica"),
    ],
)
def test_a_replica_of_another_model_is_refused(server, bare, repacking, options, cause):
    with pytest.raises(sw.PlanError, match=cause):
        start(bare, **loading(replica=server), **options)


def test_a_replica_of_another_size_is_refused(server, bare, repacking):
    with pytest.raises(sw.PlanError, match="workers is 2 in the running replica and 1"):
        start(bare, **loading(replica=2 * offer_weights(server)))


def test_an_offer_ends_with_its_version(server, bare, repacking):
    old = offer_weights(server)
    assert offer_weights(server) == old
    update(server, 4)
    assert offer_weights(server) != old
    with pytest.raises(sw.StaleHandleError, match="ask it for a new offer"):
        start(bare, **loading(replica=old))


def test_a_reader_gets_one_version_while_the_replica_is_updated(server):
    def read(opened):
        with opened:
            return dict(opened)

    (handle,) = [sw.PublisherHandle.from_bytes(bytes.fromhex(one)) for one in offer_weights(server)]
    before, during = read(sw.stream([handle])), sw.stream([handle])
    updating = threading.Thread(target=update, args=(server, 5))
    updating.start()
    try:
        got = read(during)
    finally:
        updating.join()
    assert got.keys() == before.keys() and all(torch.equal(got[one], before[one]) for one in got)
    assert versions(server) == [5]
    outputs = json.loads(got["$description"].numpy().tobytes())["outputs"]
    assert len(outputs) > 10 and all(any(one) for one in outputs.values())


def test_reload_follows_the_trainer_and_incomplete_weights_are_not_offered(tmp_path):
    folder = only_config(tmp_path / "bare", "llama")
    model = bed.tiny_model("llama")
    with sw.Publisher(model, snapshot=True) as publisher:
        publisher.publish(7)
        with bed.offline(folder, **loading(sources=[publisher.handle.to_bytes().hex()])) as llm:
            assert error_against(llm, model) < 1e-4 and versions(llm) == [7]
            model.load_state_dict(bed.tiny_model("llama", seed=1).state_dict())
            publisher.publish(8)
            llm.collective_rpc("reload_weights")
            assert error_against(llm, model) < 1e-4 and versions(llm) == [8]

            llm.collective_rpc(let_worker_sleep)
            (offered,) = offer_weights(llm)
            llm.sleep(2)
            with pytest.raises(sw.StaleHandleError):
                sw.list_offered([sw.PublisherHandle.from_bytes(bytes.fromhex(offered))])
            with pytest.raises(sw.ArgumentError, match="asleep"):
                offer_weights(llm)
            llm.wake_up()
            with pytest.raises(sw.ArgumentError, match="incomplete"):
                offer_weights(llm)

            publisher.close()
            with pytest.raises(sw.StaleHandleError):
                llm.collective_rpc("reload_weights")
            with pytest.raises(Exception, match="incomplete"):
                bed.generate(llm)

            path = str(bed.saved(tmp_path / "full", "llama"))
            llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
            assert error_against(llm, bed.tiny_model("llama", seed=99)) < 1e-4
            assert versions(llm) == [None] and offer_weights(llm)


def test_a_replica_with_other_ties_is_refused(tmp_path):
    """vLLM unties the head if the checkpoint has one, which a replica without it cannot know."""
    folder = bed.saved(tmp_path, "llama")
    with bed.offline(folder) as first:
        offered = offer_weights(first)
        only_config(folder, "llama", tie_word_embeddings=True)
        with pytest.raises(sw.PlanError, match=r"the layout of model\.embed_tokens\.weight"):
            start(folder, **loading(replica=offered))


def test_a_quantised_replica_of_two_workers(trainer, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_BED_QUANTISES", "1")
    options = {"quantization": "fp8_per_block", "dtype": "float16", "tensor_parallel_size": 2}
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
    sizes |= {"tie_word_embeddings": True, "initializer_range": 0.03}
    folder = only_config(tmp_path, "llama", **sizes)
    handles = trainer.start("llama", **sizes)
    trainer.publish_step(1)
    sources = [one.to_bytes().hex() for one in handles]
    with bed.offline(folder, **options, **loading(sources=sources, version=1)) as first:
        old, rounding = bed.generate(first), bed.logprob_error(first, trainer.logprobs)
        assert 0 < rounding < 0.1
        with bed.offline(folder, **options, **loading(replica=offer_weights(first))) as second:
            assert bed.generate(second) == old and versions(second) == [1, 1]
            trainer.publish_step(2)
            for engine in (first, second):
                bed.connect(engine, handles)
                bed.update(engine, 2)
            assert bed.generate(second) == bed.generate(first) != old


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs one source"),
        ({"replica": "http://127.0.0.1:1", "sources": []}, "needs one source"),
        ({"replica": "http://127.0.0.1:1", "version": 3}, r"has \['version'\]"),
        ({"replica": "http://127.0.0.1:1", "timeout": "long"}, "positive number"),
        ({"sources": ["zz"]}, "handles"),
        ({"sources": [], "keep": ["*"]}, r"has \['keep'\]"),
    ],
)
def test_bad_options_are_refused(options, cause):
    from vllm.config import LoadConfig

    from shardwire.integrations.vllm._loader import Loader

    with pytest.raises(sw.ArgumentError, match=cause):
        Loader(LoadConfig(model_loader_extra_config=options))
