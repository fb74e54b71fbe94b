"""The release of vLLM that this adapter has been run with."""

from contextlib import AbstractContextManager

from .._interfaces import interface_of


def vllm_interface() -> AbstractContextManager[None]:
    return interface_of("vllm", "0.36")
