"""How the trainer and the workers both name a synced adapter."""

import zlib

SCHEME = "shardwire://"
"""A LoRA request's path begins with this if the adapter is in the workers' memory."""


def adapter_id(name: str) -> int:
    """It fits 31 bits, and is far from the small numbers that vLLM and its users count with."""
    return zlib.crc32(name.encode()) % 2**30 + 2**30
