"""These tests run in the environment build/python-trainers, through `./dev test-trainers`."""

import os
import uuid

os.environ.update(
    SHARDWIRE_TOKEN=f"secret-{uuid.uuid4()}",
    HF_HUB_OFFLINE="1",
    GLOO_SOCKET_IFNAME="lo",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",
)
