"""vLLM's weight transfer back end and model loader named "shardwire", and the trainer's side."""

from ._weight_sync import WeightSync

__all__ = ["WeightSync"]
