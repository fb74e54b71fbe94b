"""This environment has no Megatron-Core, and a PyTorch from before its transport interface."""

import importlib.metadata

import pytest

import shardwire as sw
from shardwire.integrations import megatron


@pytest.mark.old_torch
def test_the_transport_says_which_pytorch_it_needs():
    (entry,) = importlib.metadata.entry_points(
        group="torch.distributed.transports", name="shardwire"
    )
    with pytest.raises(sw.Error, match="install its release 2.15 or 2.16"):
        entry.load()


def test_megatrons_weights_say_what_to_install():
    with pytest.raises(sw.Error, match="megatron-core is not installed"):
        sw.Publisher(megatron.weights(object()), snapshot=False)
