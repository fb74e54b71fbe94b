"""Makes TRL's trainers send their weights to a vLLM server through Shardwire.

Call `use_shardwire` before making the trainer, and start the server with the `shardwire` weight
transfer back end. Each of vLLM's workers then reads its own shard from the trainer's ranks, and no
NCCL communicator is made for the weights. Across hosts, give both sides a reachable address in the
`listen` setting, and the same `token`.

### How the weights travel

This applies to `GRPOTrainer`, `RLOOTrainer`, `AsyncGRPOTrainer`, and the other trainers that use
TRL's `VLLMGeneration`.

- With FSDP2, DDP or a single process, the workers read the parameters themselves while the trainer
  waits. Nothing is gathered.
- With LoRA, the workers also merge the adapter.
- With DoRA or another variant of LoRA, FSDP1, DeepSpeed ZeRO-3 or 4-bit bitsandbytes, only TRL can
  produce the values, so it gathers and merges each tensor. Each rank keeps a share of the result
  until the workers have read it. Together the shares make one copy of the model.

Two cases work as they do without Shardwire. With LoRA and a server that has `--enable-lora`, TRL
saves the adapter and the server loads it. With `vllm_mode="colocate"`, the weights stay within the
process.

### Releases

This module is written for TRL 1.21 and vLLM 0.36, and the trainer's environment needs both. TRL
1.21.0 has code for vLLM 0.36, but declares only older releases and warns about this one. So install
`trl` and `vllm==0.36.0`, and not the extra `trl[vllm]`, which would choose an older vLLM.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from .._errors import ArgumentError
from .._weights import LocalShard
from ._gathered import free, shares_of
from ._interfaces import interface_of
from .vllm import WeightSync

__all__ = ["use_shardwire"]

_TESTED = "1.21"
_replaced: dict[str, Any] = {}


class _Sender:
    """Stands where TRL keeps vLLM's trainer-side engine. Every rank makes one, and calls it."""

    def __init__(self, weights: Any, url: str | None, options: dict[str, Any]) -> None:
        """Only the main process gives the URL, and so it drives the server."""
        self._sync = WeightSync(weights, url, **options)

    def send_weights(self) -> None:
        self._sync.update()


class _GatheringSender(_Sender):
    """For a model whose values only TRL can give. Each rank offers a share of them."""

    def __init__(
        self, gather: Callable[[], Any], accelerator: Any, url: str | None, options: dict[str, Any]
    ) -> None:
        self._gather = gather
        self._place = accelerator.process_index, accelerator.num_processes
        self._shards: dict[str, LocalShard] = {}
        super().__init__(lambda: self._shards, url, options)

    def send_weights(self) -> None:
        shares = shares_of(self._gather(), *self._place)
        self._shards = {one.name: one.shard for one in shares if one.shard}
        try:
            super().send_weights()
        finally:
            free(self._shards.values())


def _needs_gathering(model: Any, accelerator: Any) -> bool:
    from trl.distributed import DistributedBackend

    backend = DistributedBackend(accelerator)
    return bool(
        backend.is_zero3
        or backend.fsdp_version == 1
        or getattr(model, "is_loaded_in_4bit", False)
        or any(getattr(one, "lora_variant", None) for one in model.modules())  # Such as DoRA.
    )


def _check_server(url: str, config: dict[str, Any]) -> None:
    backend = (config["weight_transfer_config"] or {}).get("backend")
    if backend != "shardwire":
        takes = f"uses the weight transfer back end '{backend}'" if backend else "takes no weights"
        raise ArgumentError(
            f"the vLLM server at {url} {takes}; start it with "
            """--weight-transfer-config '{"backend": "shardwire"}'"""
        )


def use_shardwire(**options: Any) -> None:
    """Makes TRL's trainers in this process send their weights through Shardwire.

    Call it on every rank, before making a trainer. TRL has no registry of ways to send weights, so
    this replaces the four methods of TRL's that choose NCCL. The change holds for the whole
    process, and cannot be undone. From then on, a trainer raises `ArgumentError` when it connects
    to a server that lacks the `shardwire` back end.

    Args:
        **options: Keywords for the `WeightSync` that each trainer gets, such as `timeout`, `ignore`
            or `keep`. They are checked only when the trainer makes it. A later call replaces them
            for trainers made after that call.

    Raises:
        Error: TRL or vLLM is not installed, or its release lacks something that Shardwire uses. The
            message names the release to install, and TRL is left unchanged.

    Threads:
        Call it while no other thread is using TRL. It imports TRL and vLLM, and waits for no other
        rank.
    """

    def sender_for(model: Any, gather: Callable[[], Any], accelerator: Any, url: Any) -> _Sender:
        if _needs_gathering(model, accelerator):
            return _GatheringSender(gather, accelerator, url, options)
        return _Sender(model, url, options)

    def check_client(client: Any, device: Any) -> Any:
        _check_server(client.base_url, client.get_server_info())
        return device

    def make_sender(generation: Any) -> Any:
        if generation.mode != "server":
            return _replaced["_init_weight_transfer_engine"](generation)
        url = generation.vllm_client.base_url if generation.accelerator.is_main_process else None
        gather = generation._iter_named_params
        return sender_for(generation.model, gather, generation.accelerator, url)

    def check_async_client(transfer: Any) -> None:
        transfer.vllm.wait_for_server_ready()
        _check_server(transfer.vllm.server_url, transfer.vllm.get_server_info())

    def send_and_leave_nothing(trainer: Any) -> Iterator[Any]:
        """Every rank of async GRPO asks for the tensors to broadcast, while vLLM is paused."""
        if not hasattr(trainer, "_shardwire_sender"):
            model = trainer.accelerator.unwrap_model(trainer.model)
            url = trainer.vllm_client.server_url if trainer.accelerator.is_main_process else None
            gather = functools.partial(_replaced["_streaming_iter"], trainer)
            trainer._shardwire_sender = sender_for(model, gather, trainer.accelerator, url)
        trainer._shardwire_sender.send_weights()
        return iter(())

    with interface_of("vllm", "0.36"):
        # With a release that lacks this, TRL opens its communicator by another way.
        from vllm.distributed.weight_transfer.base import WeightSource  # noqa: F401

    with interface_of("trl", _TESTED):
        from trl.generation.vllm_client import VLLMClient
        from trl.generation.vllm_generation import VLLMGeneration
        from trl.generation.weight_transfer import WeightTransferClient
        from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer

        replacements = [
            (VLLMClient, "_check_weight_transfer", check_client),
            (VLLMGeneration, "_init_weight_transfer_engine", make_sender),
            (WeightTransferClient, "init_weight_transfer", check_async_client),
            (AsyncGRPOTrainer, "_streaming_iter", send_and_leave_nothing),
        ]
        for owner, name, _ in replacements:
            _replaced.setdefault(name, getattr(owner, name))
    for owner, name, method in replacements:
        setattr(owner, name, method)
