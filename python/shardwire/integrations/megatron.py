"""Offers a Megatron-Core model's sharded state dict to a publisher, as views of its parameters."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from .._errors import ArgumentError, PlanError, plan_error
from .._weights import LocalShard, is_extra_state, is_wrapper_subclass
from ._interfaces import interface_of
from ._megatron_names import HuggingFaceNames, without_padding

__all__ = ["weights"]

_TESTED = "0.21"


def weights(
    model: Any,
    *,
    vocab_size: int | None = None,
    names: Literal["huggingface", "megatron"] = "huggingface",
) -> Callable[[], dict[str, list[LocalShard]]]:
    """This rank's shards, for `sw.Publisher`, which reads them again at each `publish`.

    `model` is a module, or the list of this rank's virtual pipeline stages. `vocab_size` is the
    size of the vocabulary without Megatron's padding. `names` are those of Hugging Face's
    checkpoints for Llama and Qwen, or those of Megatron's distributed checkpoints for any model.
    """
    if names not in ("huggingface", "megatron"):
        raise ArgumentError(f"names is {names!r}; pass 'huggingface' or 'megatron'")
    if vocab_size is not None and operator.index(vocab_size) < 1:
        raise ArgumentError(f"vocab_size is {vocab_size}; pass the number of tokens, or None")
    stages = list(model) if isinstance(model, Sequence) else [model]
    if not stages:
        raise ArgumentError("the list of models is empty; pass this rank's pipeline stages")

    def read() -> dict[str, list[LocalShard]]:
        shards: dict[str, list[LocalShard]] = {}
        with interface_of("megatron-core", _TESTED):
            for stage in stages:
                for name, shard in _shards_of(_unwrapped(stage), names, vocab_size):
                    shards.setdefault(name, []).append(shard)
            for stage in stages:
                _finish_optimizer_step(stage)
        return shards

    return read


def _unwrapped(stage: Any) -> Any:
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.transformer.module import Float16Module, MegatronModule
    from megatron.core.utils import unwrap_model

    model = unwrap_model(stage, (DistributedDataParallel, Float16Module))
    if not isinstance(model, MegatronModule):
        raise TypeError(
            f"a {type(model).__name__} is no module of Megatron-Core's; pass the model, or the "
            "list of its virtual pipeline stages"
        )
    config = model.config
    is_resharded = any(
        getattr(config, f"{kind}gtp_weight_remat_size", 1) > 1 for kind in ("", "expert_")
    )
    if is_resharded or unwrap_model(model) is not model:
        raise PlanError(
            "under FSDP or GTP, Megatron's state dict may gather or pad its tensors; "
            "train with its DistributedDataParallel"
        )
    return model


def _shards_of(model: Any, names: str, vocab_size: int | None) -> Iterator[tuple[str, LocalShard]]:
    renamer = HuggingFaceNames(model) if names == "huggingface" else None
    for one in _sharded_tensors(model):
        # The leading axes number the layers and experts, which Megatron stacks under one key.
        stacked = one.data.detach()[(None,) * one.prepend_axis_num]
        whole = LocalShard(stacked, one.global_shape, one.global_offset)
        if (shard := without_padding(one.key, whole, vocab_size)) is None:
            continue
        if renamer:
            yield from renamer.shards(one.key, shard, one.prepend_axis_num)
        else:
            yield one.key, shard


def _sharded_tensors(model: Any) -> Iterator[Any]:
    """Replicas are included, so that readers spread over them and compare them."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    for name, parameter in model.named_parameters():
        if is_wrapper_subclass(parameter):
            raise plan_error(
                name,
                f"a {type(parameter).__name__} does not keep its values as plain memory; "
                "train without fp8_param and fp4_param",
            )
    # A model with process groups of its own may have no global ones to fall back on.
    group = getattr(getattr(model, "pg_collection", None), "dp_cp", None)
    state = model.sharded_state_dict(metadata=None if group is None else {"dp_cp_group": group})
    apply_factories(state)
    for name, value in state.items():
        for one in nested_values([value]):
            if isinstance(one, ShardedTensor):
                yield one
            elif not is_extra_state(key := getattr(one, "key", name)):
                raise plan_error(
                    key, f"it is a {type(one).__name__}; make it a ShardedTensor in the state dict"
                )


def _finish_optimizer_step(stage: Any) -> None:
    """With `overlap_param_gather`, a step updates only this rank's part of each parameter.

    Megatron would fetch the rest during the next forward pass, which is too late for a reader.
    """
    from megatron.core.utils import PARAM_READY_CALLBACK_ATTR

    # These lead to the buckets even if the model was passed without its wrapper.
    callbacks = (getattr(one, PARAM_READY_CALLBACK_ATTR, None) for one in stage.parameters())
    for group in dict.fromkeys(one._bucket_group() for one in callbacks if one):
        if group is None or not group.param_sync_via_bucket_group:
            continue
        was_dispatched = group.param_gather_dispatched
        if not was_dispatched or group.param_gather_handle is not None:
            group.start_param_sync(force_sync=True)
            # The step may be yet to come, and the next forward pass must then gather again.
            group.param_gather_dispatched = was_dispatched
