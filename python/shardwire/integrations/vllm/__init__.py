"""vLLM's weight transfer back end and model loader named "shardwire", and the trainer's side."""

from ._adapter_sync import AdapterSync
from ._clients import offer_weights
from ._weight_sync import WeightSync

__all__ = ["AdapterSync", "WeightSync", "offer_weights"]
