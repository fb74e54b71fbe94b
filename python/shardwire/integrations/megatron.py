"""Publishes a Megatron-Core model's sharded state dict, by default under Hugging Face's names.

Pass the result of `weights` to a `Publisher` or a `WeightSync` on every rank. Each rank offers
views of its own parameters, so nothing is gathered or copied. "Rules of weight sync" applies as to
any publisher. The module is written for megatron-core 0.21, which needs Python 3.12.

### Hugging Face's names

`names="huggingface"` is for a `GPTModel` with the architecture of Llama, Qwen2, Qwen3, Qwen2-MoE or
Qwen3-MoE, under any mix of tensor, pipeline, expert, expert tensor and data parallelism.

| In Megatron | Offered as |
|---|---|
| `linear_qkv`, interleaved by query group | `q_proj`, `k_proj` and `v_proj` |
| `linear_fc1` | `gate_proj` and `up_proj` |
| Experts, sequential or grouped | `mlp.experts.N.*` |
| The shared expert and its gate | `mlp.shared_expert.*` and `mlp.shared_expert_gate` |
| Layer norms, fused into a linear layer or not | `input_layernorm` and `post_attention_layernorm` |
| The norms of queries and keys | `q_norm` and `k_norm` |
| Tied embeddings, on the first and the last stage | Both `embed_tokens` and `lm_head`, tied |

`linear_qkv` is split correctly even if there are more ranks than query groups. Every replica of a
shard is offered, whatever its `replica_id`, so readers spread their load over the replicas and
check that they agree.

A tensor that has no Hugging Face name is a `PlanError`. So is a setting under which Hugging Face's
model would compute something else from the same tensors, and the error names the setting. Examples
are `layernorm_zero_centered_gamma`, `rotary_interleaved`, an activation other than SwiGLU, a
sigmoid router, and experts whose gate and up rows are interleaved. Values that `config.json` holds,
such as the rotary base and the norms' epsilon, are not weights and are not compared. Make sure
yourself that they agree.

### Megatron's names

`names="megatron"` works for any Megatron-Core module. The keys and shapes are those of Megatron's
distributed checkpoints. Equal layers and experts are stacked along leading axes, QKV stays
interleaved, and `linear_fc1` has all its gate rows before all its up rows.

### Limits

- With `overlap_param_gather`, Megatron leaves the last all-gather of an optimizer step to the next
  forward pass, which is too late for a reader. Making the publisher and calling `publish` therefore
  run that all-gather early, so all data-parallel ranks must do both at the same point. The next
  forward pass then gathers as usual.
- Megatron's FSDP, GTP, `fp8_param` and `fp4_param` are a `PlanError`.
- Extra state, which holds FP8's scaling history, is not offered.
"""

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
    """Describes this rank's shards of a Megatron-Core model, for a `Publisher` or a `WeightSync`.

    This call checks only its arguments. The model is read when the publisher is made, and again at
    each `publish`, so those calls raise every error below except `ArgumentError`.

    Args:
        model: A Megatron-Core module, or the list of this rank's virtual pipeline stages. It may be
            wrapped in Megatron's `DistributedDataParallel` and `Float16Module`.
        vocab_size: The `vocab_size` of the model's `config.json`. Megatron pads the vocabulary and
            does not keep its true size. By default the padding is offered too, and a generator with
            fewer rows gets a `PlanError`.
        names: `"huggingface"` for the names of Hugging Face's Llama and Qwen checkpoints, or
            `"megatron"` for those of Megatron's distributed checkpoints.

    Returns:
        A function to pass as `weights`. It returns this rank's `LocalShard`s by name.

    Raises:
        ArgumentError: `names` is neither of the two, `vocab_size` is below 1, or the list is empty.
        TypeError: `model` is not a Megatron-Core module.
        PlanError: The model cannot be offered under these names, it uses something listed under
            "Limits", or `vocab_size` is larger than its embedding.
        Error: megatron-core is not installed, or its release lacks something that Shardwire uses.

    Threads:
        Any thread may call this, and it does not block. The returned function runs on the thread
        that makes the publisher or calls `publish`, which must not happen during a training step.
        With `overlap_param_gather`, it may block in an all-gather with the other data-parallel
        ranks.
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
            f"a {type(model).__name__} is not a Megatron-Core module; pass the model, or the "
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
