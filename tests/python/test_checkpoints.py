"""Checkpoints as sources, with real files of safetensors and transformers."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fused_llama import FusedLlama
from harness import reshard
from safetensors.torch import load_file, save_file
from scripts import PRELUDE, run_script
from test_dtensors import model, sharded
from transformers import LlamaConfig, LlamaForCausalLM

import shardwire as sw


def saved(path, value=1.0, size=4096):
    save_file({"w": torch.full((size,), value)}, path)
    return path


def loaded(path, live, **options):
    with sw.open_checkpoint(path) as source:
        subscriber = sw.Subscriber([source.handle], live, **options)
        assert subscriber.pull().get() == subscriber.verify().get() == 0
    return live


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(found[name], tensor), name


def llama(tied):
    config = LlamaConfig(
        vocab_size=101,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
    )
    return LlamaForCausalLM(config)


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_of_transformers_loads_from_its_folder(tmp_path, tied):
    trained = llama(tied)
    trained.save_pretrained(tmp_path, max_shard_size="20KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert ("lm_head.weight" in index["weight_map"]) != tied
    assert_same(loaded(str(tmp_path), llama(tied)).state_dict(), trained.state_dict())
    # As after `to_empty`, or on a pipeline's last stage, the head has memory of its own.
    assert_same(loaded(tmp_path, llama(False)).state_dict(), trained.state_dict())

    expected, traced = (FusedLlama(trained.config, torch.bfloat16, 1, 2) for _ in range(2))
    expected.load_weights(trained.state_dict().items())
    loaded(tmp_path, traced, loader=traced.load_weights)
    assert_same(traced.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "config, is_tied",
    [
        ({"tie_word_embeddings": False}, False),
        ({}, False),
        ({"transformers_version": "4.42.0"}, True),
        ({"transformers_version": "4.42.0", "model_type": "llama"}, False),
        ({"model_type": "gemma"}, True),
        ({"transformers_version": "4.42.0", "text_config": {"tie_word_embeddings": False}}, False),
        ({"transformers_version": "4.42.0", "llm_config": {"tie_word_embeddings": False}}, False),
        (
            {"transformers_version": "4.42.0", "thinker_config": {"tie_word_embeddings": False}},
            False,
        ),
        ({"text_config": {"tie_word_embeddings": True}}, True),
    ],
)
def test_a_missing_head_is_the_embedding_only_if_the_config_says_so(tmp_path, config, is_tied):
    embedding = torch.randn(5, 3)
    save_file({"model.embed_tokens.weight": embedding}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    live = {"lm_head.weight": torch.zeros(5, 3)}
    if is_tied:
        assert_same(loaded(tmp_path, live), {"lm_head.weight": embedding})
    else:
        with pytest.raises(sw.PlanError, match="no source offers it"):
            loaded(tmp_path, live)


def test_a_tied_model_loads_from_a_file_that_has_a_copy_of_the_head(tmp_path):
    trained = llama(True)
    trained.config.save_pretrained(tmp_path)
    state = {name: one.clone() for name, one in trained.state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    assert_same(loaded(tmp_path, llama(True)).state_dict(), state)

    state["lm_head.weight"] += 1
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(sw.PlanError, match="hold them as separate tensors"):
        loaded(tmp_path, llama(True))
    assert_same(loaded(tmp_path, llama(False)).state_dict(), state)


@pytest.mark.parametrize("layout", ["dp=2,tp=2", "fsdp=3"])
def test_a_folder_of_rank_files_gives_the_whole_model(tmp_path, layout):
    trained = llama(True)
    trained.save_pretrained(tmp_path / "model")
    reshard(tmp_path / "model", "fsdp=1", layout, "--out", tmp_path / "ranks")
    for tied in False, True:
        assert_same(loaded(tmp_path / "ranks", llama(tied)).state_dict(), trained.state_dict())


def test_opening_reads_only_samples_of_replicas(tmp_path):
    def bytes_read():
        with open("/proc/self/io") as counts:
            return int(counts.readline().removeprefix("rchar:"))

    save_file({"w": torch.ones(2048, 1024)}, tmp_path / "model.safetensors")
    reshard(tmp_path / "model.safetensors", "fsdp=1", "dp=2", "--out", tmp_path / "ranks")
    before = bytes_read()
    sw.open_checkpoint(tmp_path / "ranks").close()
    assert bytes_read() - before < 1 << 20
    rewrite(max((tmp_path / "ranks").glob("*.safetensors")))
    with pytest.raises(sw.ArgumentError, match="have different values"):
        sw.open_checkpoint(tmp_path / "ranks")


class Rank(sw.Actor):
    def __init__(self):
        torch.set_num_threads(1)
        dist.init_process_group("gloo")

    @sw.endpoint
    def save(self, folder):
        writer = dcp.HuggingFaceStorageWriter(folder, save_distributed=True)
        dcp.save(sharded(model(1, 12), "fsdp").state_dict(), storage_writer=writer)

    @sw.endpoint
    def load_and_run(self, handle, style):
        module = sharded(model(2, 12), style)
        sw.Subscriber([handle], module, group=dist.group.WORLD).pull().get()
        with torch.no_grad():
            return module(torch.ones(6))


def test_dtensors_load_what_pytorchs_ranks_saved_in_another_layout(tmp_path, spawn):
    trained = model(1, 12)
    ranks = spawn(Rank)
    ranks.save.call(str(tmp_path)).get()
    assert len(list(tmp_path.glob("shard-*.safetensors"))) == 4
    with sw.open_checkpoint(tmp_path) as source:
        for style in "fsdp", "fsdp+tp":
            for output in ranks.load_and_run.call(source.handle, style).get():
                torch.testing.assert_close(output, trained(torch.ones(6)))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_another_process_loads_its_columns_with_a_cast(tmp_path, transport):
    save_file({"w": torch.arange(600.0).view(20, 30).half()}, tmp_path / "model.safetensors")
    with sw.open_checkpoint(tmp_path) as source:
        run_script(
            f"""
            own = np.zeros((20, 10), np.float32)
            handle = sw.PublisherHandle.from_bytes({source.handle.to_bytes()!r})
            subscriber = sw.Subscriber([handle], {{"w": sw.LocalShard(own, (20, 30), (0, 10))}})
            assert subscriber.pull().get() == subscriber.verify().get() == 0
            assert (own == np.arange(600).reshape(20, 30)[:, 10:20]).all()
            assert subscriber.last_pull["bytes_by_transport"] == {{"{transport}": own.nbytes}}
            """,
            SHARDWIRE_TRANSPORT=transport,
        )


class WithExtraStep(torch.nn.Module):
    """Its load hook makes a subscriber stage the weights."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(4096))
        self.register_load_state_dict_pre_hook(lambda *_: None)


@pytest.mark.parametrize("is_module", [False, True])
def test_version_0_of_each_new_source_replaces_the_weights(tmp_path, is_module):
    live = WithExtraStep() if is_module else {"w": torch.zeros(4096)}
    first, second = (
        sw.open_checkpoint(saved(tmp_path / f"{n}.safetensors", n)) for n in (1.0, 2.0)
    )
    trainer = sw.Publisher({"w": torch.full((4096,), 3.0)}, snapshot=True)
    trainer.publish(0)
    subscriber = sw.Subscriber([first.handle], live)
    for source, value in (first, 1), (second, 2), (trainer, 3), (first, 1):
        subscriber.set_sources([source.handle])
        assert subscriber.available(newer_than=subscriber.version, timeout=30).get() == 0
        assert subscriber.pull().get() == 0
        assert (live.w if is_module else live["w"]).unique().tolist() == [value]


def test_only_the_same_checkpoint_is_a_replica(tmp_path):
    path = saved(tmp_path / "model.safetensors")
    live = {"w": torch.zeros(4096)}
    first = sw.open_checkpoint(path)
    sw.Subscriber([first.handle], live).pull().get()
    later = sw.open_checkpoint(path)
    assert sw.Subscriber([first.handle, later.handle], live).pull(0).get() == 0

    copy = shutil.copy(path, tmp_path / "copy.safetensors")
    trainer = sw.Publisher({"more": torch.ones(1)}, snapshot=True)
    trainer.publish(0)
    for other in sw.open_checkpoint(copy), trainer:
        with pytest.raises(sw.PlanError, match="pass the handles of one run"):
            sw.Subscriber([first.handle, other.handle], live, ignore=["more"]).pull().get()
    alike = [sw.open_checkpoint(one, run="base") for one in (path, copy)]
    assert sw.Subscriber([one.handle for one in alike], live).pull().get() == 0


def rewrite(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))


def rewrite_and_keep_time(path):
    before = path.stat()
    rewrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def save_over(path):
    torch.save(torch.zeros(10_000), path)


@pytest.mark.parametrize(
    "change", [rewrite, rewrite_and_keep_time, save_over, lambda path: os.truncate(path, 100)]
)
def test_a_file_that_is_written_in_place_is_refused(tmp_path, change):
    path = saved(tmp_path / "model.safetensors")
    with sw.open_checkpoint(path) as source:
        early = sw.Subscriber([source.handle], {"w": torch.zeros(4096)})
        early.pull().get()
        change(path)
        for pending in (
            early.verify(),
            sw.Subscriber([source.handle], {"w": torch.ones(4096)}).pull(),
        ):
            with pytest.raises(sw.MismatchError, match=r"model\.safetensors has changed") as caught:
                pending.get()
            assert caught.value.tensors == ["w"]


@pytest.mark.parametrize(
    "change",
    [
        os.remove,
        lambda path: os.replace(saved(path.with_name("new"), 2.0), path),
        lambda path: path.rename(path.with_name("old")),
        lambda path: path.chmod(0o400),
        lambda path: os.link(path, path.with_name("backup")),
    ],
)
def test_a_file_that_is_replaced_or_moved_is_served_as_it_was(tmp_path, change):
    path = saved(tmp_path / "model.safetensors")
    live = {"w": torch.zeros(4096)}
    with sw.open_checkpoint(path) as source:
        change(path)
        sw.Subscriber([source.handle], live).pull().get()
    assert live["w"].unique().tolist() == [1]


def test_a_file_that_is_cut_short_during_a_pull_fails_it(tmp_path):
    path = saved(tmp_path / "model.safetensors", size=32 << 20)
    run_script(
        f"""
        import faulthandler, shutil
        own = np.zeros(32 << 20, np.float32)
        for _ in range(20):  # A pull may be over before this thread runs again.
            path = shutil.copy({str(path)!r}, {str(tmp_path / "cut")!r})
            source = sw.open_checkpoint(path)
            faulthandler.enable()  # It takes SIGBUS for itself.
            own[:] = 0
            pending = sw.Subscriber([source.handle], {{"w": own}}).pull()
            while not own[0]:
                pass
            os.truncate(path, 0)
            try:
                pending.get()
                assert own.all()
            except sw.MismatchError:
                if not own.all():
                    break
        else:
            raise SystemExit("no pull was interrupted")
        """,
        SHARDWIRE_LOG_LEVEL="off",
    )


@pytest.mark.parametrize(
    "steps", ["", "enable open", "open enable pull", "open enable pull disable"]
)
def test_a_bus_error_of_the_application_still_ends_it(tmp_path, steps):
    path = saved(tmp_path / "model.safetensors")
    text = f"""
import faulthandler, mmap, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for step in {steps or "open"!r}.split():
    if step == "open":
        source = sw.open_checkpoint({str(path)!r})
    elif step == "pull":
        sw.Subscriber([source.handle], {{"w": np.zeros(4096, np.float32)}}).pull().get()
    else:
        getattr(faulthandler, step)()
with open({str(path)!r}, "r+b") as file:
    own = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    own[0]
"""
    ended = subprocess.run([sys.executable, "-c", PRELUDE + text], capture_output=True, timeout=60)
    assert ended.returncode == -signal.SIGBUS
    assert (b"Bus error" in ended.stderr) == ("enable" in steps and "disable" not in steps)


def test_closing_lets_go_of_the_files_and_makes_the_handle_stale(tmp_path):
    path = saved(tmp_path / "model.safetensors")
    with sw.open_checkpoint(path) as source:
        subscriber = sw.Subscriber([source.handle], {"w": torch.zeros(4096)})
        subscriber.pull().get()
        assert not hasattr(source, "publish") and not hasattr(source, "retract")
        with pytest.raises(TypeError, match=r"send its \.handle"):
            pickle.dumps(source)
    with pytest.raises(sw.StaleHandleError):
        subscriber.pull().get()
    with open("/proc/self/maps") as mappings:
        assert str(path) not in mappings.read()
    assert str(path) not in {os.path.realpath(one.path) for one in os.scandir("/proc/self/fd")}


def test_bad_paths_are_refused(tmp_path):
    for path, cause in [
        (tmp_path / "absent", "cannot open"),
        (tmp_path, "has no .safetensors file"),
        ("model\0", "null character"),
    ]:
        with pytest.raises(sw.ArgumentError, match=cause):
            sw.open_checkpoint(path)
    with pytest.raises(TypeError):
        sw.open_checkpoint(3)


def test_a_path_need_not_be_utf_8(tmp_path):
    folder = tmp_path / os.fsdecode(b"mod\xe8le")
    folder.mkdir()
    path = saved(tmp_path / "model.safetensors")
    expected = load_file(path)
    shutil.copy(path, folder)
    assert_same(loaded(folder, {"w": torch.zeros(4096)}), expected)
