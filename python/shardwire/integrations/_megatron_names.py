"""Where the rows of a Megatron GPTModel's tensors lie in Hugging Face's Llama and Qwen."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._errors import PlanError, plan_error
from .._weights import LocalShard

_EMBEDDING, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"

_OUTSIDE_LAYERS = {
    _EMBEDDING: "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    _HEAD: "lm_head.weight",
}

_QKV, _GATE_UP = "{qkv}", "{gate_up}"

# Transformer Engine fuses most norms into the next linear layer, and others keep their own name.
_IN_LAYERS = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_qkv.weight": f"self_attn.{_QKV}.weight",
    "self_attention.linear_qkv.bias": f"self_attn.{_QKV}.bias",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "self_attention.linear_proj.bias": "self_attn.o_proj.bias",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.weight": f"mlp.{_GATE_UP}.weight",
    "mlp.linear_fc1.bias": f"mlp.{_GATE_UP}.bias",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
    "mlp.linear_fc2.bias": "mlp.down_proj.bias",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.experts.experts.linear_fc1.weight": f"mlp.experts.#.{_GATE_UP}.weight",
    "mlp.experts.experts.linear_fc2.weight": "mlp.experts.#.down_proj.weight",
    "mlp.shared_experts.linear_fc1.weight": f"mlp.shared_expert.{_GATE_UP}.weight",
    "mlp.shared_experts.linear_fc2.weight": "mlp.shared_expert.down_proj.weight",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
}

# A layer's number is in the key only if the layers differ. Otherwise it is the first axis.
_LAYER_KEY = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)")

# With one of these on, tensors of the usual names and shapes compute something else.
_MUST_BE_OFF = [
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "apply_residual_connection_post_layernorm",
    "attention_output_gate",
    "attn_logit_softcapping",
    "enable_mhc_connections",
    "experimental_attention_variant",
    "glu_linear_offset",
    "heterogeneous_block_specs",
    "layernorm_zero_centered_gamma",
    "mtp_num_layers",
    "multi_latent_attention",
    "no_rope_freq",
    "qk_l2_norm",
    "rotary_interleaved",
    "use_grouped_gemm_for_dense_mlp",
    "use_mup",
    "wide_residual",
]
_MUST_BE_OFF_WITH_EXPERTS = [
    "moe_apply_probs_on_input",
    "moe_latent_size",
    "moe_mlp_glu_interleave_size",
    "moe_router_enable_expert_bias",
    "moe_router_force_biased",
    "moe_router_force_load_balancing",
    "moe_router_group_topk",
    "moe_shared_expert_glu_interleave_size",
    "moe_shortcut_connection",
]

_MEND = "pass names='megatron', or train a model with Llama's or Qwen's architecture"


def _foreign_settings(model: Any) -> Iterator[tuple[str, Any]]:
    """Those that no `config.json` of a Llama or a Qwen could match, each with its value."""
    from torch.nn.functional import silu

    config = model.config
    off = list(_MUST_BE_OFF)
    allowed: list[tuple[Any, str, list[Any]]] = [
        (model, "position_embedding_type", ["rope", "yarn"]),
        (model, "rotary_percent", [1]),
        (config, "normalization", ["RMSNorm"]),
        (config, "gated_linear_unit", [True]),
        (config, "activation_func", [silu]),
        (config, "softmax_type", ["vanilla"]),
    ]
    if config.num_moe_experts:
        off += _MUST_BE_OFF_WITH_EXPERTS
        allowed += [
            (config, "moe_router_score_function", ["softmax"]),
            (config, "moe_router_topk_scaling_factor", [None, 1]),
        ]
        if config.moe_shared_expert_intermediate_size:
            allowed.append((config, "moe_shared_expert_gate", [True]))
        if "sinkhorn" in config.moe_router_load_balancing_type:
            yield "moe_router_load_balancing_type", config.moe_router_load_balancing_type
    for owner, name, values in allowed:
        if (value := getattr(owner, name)) not in values:
            yield name, value
    for name in off:
        value = getattr(config, name, None)
        if any(value) if isinstance(value, list) else value:
            yield name, value
    scale = config.softmax_scale
    if scale is not None and not math.isclose(scale, config.kv_channels**-0.5, rel_tol=1e-6):
        yield "softmax_scale", scale


class _Rows(NamedTuple):
    """`length` rows from `source` in one tensor are those from `target` in a tensor of `total`."""

    source: int
    length: int
    target: int
    total: int

    def of(self, shard: LocalShard) -> LocalShard | None:
        """The part of them that is in this shard, if any."""
        first = shard.offset[0]
        begin = max(first, self.source)
        end = min(first + len(shard.tensor), self.source + self.length)
        if begin >= end:
            return None
        return LocalShard(
            shard.tensor[begin - first : end - first],
            (self.total, *shard.shape[1:]),
            (self.target + begin - self.source, *shard.offset[1:]),
        )


def without_padding(key: str, shard: LocalShard, vocab_size: int | None) -> LocalShard | None:
    """None if the shard has only padding."""
    if vocab_size is None or not key.endswith((_EMBEDDING, _HEAD, "output_layer.bias")):
        return shard
    if vocab_size > shard.shape[0]:
        raise plan_error(
            key,
            f"it has {shard.shape[0]} rows, and vocab_size is {vocab_size}; "
            "pass the vocab_size of this model's config.json",
        )
    return _Rows(0, vocab_size, 0, vocab_size).of(shard)


class HuggingFaceNames:
    """For one pipeline stage. It refuses a model whose tensors would mean something else there."""

    def __init__(self, model: Any) -> None:
        from megatron.core.models.gpt import GPTModel

        if not isinstance(model, GPTModel):
            raise PlanError(
                f"only a GPTModel has Hugging Face's names, not a {type(model).__name__}; {_MEND}"
            )
        if foreign := [f"{name}={value!r}" for name, value in _foreign_settings(model)]:
            raise PlanError(
                f"with {', '.join(foreign)}, Hugging Face's models would compute something else "
                f"from these tensors; {_MEND}"
            )
        self._config = model.config
        self._is_tied = model.share_embeddings_and_output_weights

    def shards(self, key: str, shard: LocalShard, stacked: int) -> Iterator[tuple[str, LocalShard]]:
        """The first `stacked` axes of the shard number its layer and its expert."""
        name = self._name_of(key, list(shard.offset[:stacked]))
        shard = LocalShard(
            shard.tensor[(0,) * stacked], shard.shape[stacked:], shard.offset[stacked:]
        )
        if _QKV in name:
            fused, parts = _QKV, self._qkv_rows(key, shard.shape[0])
        elif _GATE_UP in name:
            half = shard.shape[0] // 2
            fused = _GATE_UP
            parts = [
                ("gate_proj", _Rows(0, half, 0, half)),
                ("up_proj", _Rows(half, half, 0, half)),
            ]
        else:
            yield name, shard
            if key == _EMBEDDING and self._is_tied:
                yield _OUTSIDE_LAYERS[_HEAD], shard
            return
        for part, rows in parts:
            if piece := rows.of(shard):
                yield name.replace(fused, part), piece

    @staticmethod
    def _name_of(key: str, numbers: list[int]) -> str:
        name = _OUTSIDE_LAYERS.get(key)
        if (match := _LAYER_KEY.fullmatch(key)) and match[2] in _IN_LAYERS:
            name = f"model.layers.{match[1] or '#'}.{_IN_LAYERS[match[2]]}"
        if name is None or name.count("#") != len(numbers):
            raise plan_error(key, f"Hugging Face's Llama and Qwen have no such tensor; {_MEND}")
        for number in numbers:
            name = name.replace("#", str(number), 1)
        return name

    def _qkv_rows(self, key: str, total: int) -> list[tuple[str, _Rows]]:
        """Each query group has its query heads, then its key head, then its value head.

        Ranks cut these rows evenly, so with more ranks than groups a cut may fall inside a head.
        """
        groups, head = self._config.num_query_groups, self._config.kv_channels
        queries = self._config.num_attention_heads // groups * head
        if total != (expected := groups * (queries + 2 * head)):
            raise plan_error(
                key, f"it has {total} rows, but the attention heads need {expected}; {_MEND}"
            )
        parts = [
            ("q_proj", 0, queries),
            ("k_proj", queries, head),
            ("v_proj", queries + head, head),
        ]
        return [
            (part, _Rows(group * (total // groups) + start, rows, group * rows, groups * rows))
            for group in range(groups)
            for part, start, rows in parts
        ]
