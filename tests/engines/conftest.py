"""These tests run in the environment build/python-vllm, through `./dev test-engines`."""

import os
import sys
import uuid
from pathlib import Path

from harness import BIN

HERE = Path(__file__).parent
FOLDERS = [str(one) for one in (BIN.parent / "python", HERE, HERE / "vllm_cpu")]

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
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    GLOO_SOCKET_IFNAME="lo",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",
)
