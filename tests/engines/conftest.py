"""These tests run in the environment build/python-vllm, through `./dev test-engines`."""

import os
import sys
import uuid
from pathlib import Path

import pytest
from harness import BIN

HERE = Path(__file__).parent
FOLDERS = [
    str(one) for one in (BIN.parent / "python", HERE, HERE / "vllm_cpu", HERE.parent / "cli")
]

# vLLM reads these when it is imported, and its workers inherit them.
sys.path[:0] = FOLDERS
os.environ.update(
    PYTHONPATH=os.pathsep.join(FOLDERS),
    SHARDWIRE_TOKEN=f"secret-{uuid.uuid4()}",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_LOGGING_LEVEL="ERROR",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Ray then uses loopback, and seeks no other address.
    RAY_USAGE_STATS_ENABLED="0",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    GLOO_SOCKET_IFNAME="lo",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",
)


@pytest.fixture(scope="session")
def trainer():
    from trainer import Rank, Trainer

    import shardwire as sw

    with sw.spawn_procs({"dp": 2}, torch_env=True) as procs:
        yield Trainer(procs.spawn("trainer", Rank))
