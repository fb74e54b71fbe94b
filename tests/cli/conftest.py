import contextlib
import os
import signal
import uuid

import pytest
import torch
from cluster import Cluster
from models import llama_tensors, save_model
from processes import holders_of


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A Llama-shaped folder with an index, plus tensors of every dtype and of odd shapes."""
    tensors = llama_tensors()
    generator = torch.Generator().manual_seed(2)
    names = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64
        complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"""
    for name in names.split():
        dtype = getattr(torch, name)
        highest = 2 if dtype == torch.bool else 256
        raw = torch.randint(
            highest, (7, 5 * dtype.itemsize), dtype=torch.uint8, generator=generator
        )
        tensors[f"extra.{name}"] = raw.view(dtype)
    tensors["extra.scalar"] = torch.tensor(1.5)
    tensors["extra.empty"] = torch.zeros(0, 3)
    tensors["extra.one_row"] = torch.arange(4).reshape(1, 4)
    config = {"num_attention_heads": 6, "num_key_value_heads": 3}
    return save_model(tmp_path_factory.mktemp("llama modèle"), tensors, config, parts=2)


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """Large enough that a repeat can be caught under way."""
    tensors = {f"w{i}": torch.full((4096, 2048), float(i)) for i in range(6)}
    return save_model(tmp_path_factory.mktemp("large"), tensors)


@pytest.fixture
def own_meshes(tmp_path, monkeypatch):
    """Gives the test a token and mesh names of its own, and kills what it leaves running."""
    token = f"secret-{uuid.uuid4()}"
    monkeypatch.setenv("SHARDWIRE_TOKEN", token)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    yield token
    for pid in holders_of(token):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def cluster_class():
    return Cluster


@pytest.fixture(scope="module")
def cluster(cluster_class, tmp_path_factory):
    assert os.geteuid() == 0, "namespaces, sshd and Slurm need root"
    with cluster_class(tmp_path_factory.mktemp("cluster")) as made:
        made.connect()
        yield made


@pytest.fixture(scope="module")
def ssh_config(cluster):
    return cluster.start_sshd()


@pytest.fixture(scope="module")
def slurm(cluster):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(cluster.start_slurm()))
        yield
