"""A small inference engine for Llama models, laid out as vLLM's are.

Q, K and V are one matrix, and so are gate and up. Under tensor parallelism each rank has whole
heads, and a padded share of the vocabulary. This file does not use Shardwire: grpo.py passes its
ordinary `load_weights` to a subscriber.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Cache = list[tuple[torch.Tensor, torch.Tensor]]


def parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, torch.nan, dtype=dtype), requires_grad=False)


class FusedLlama(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Any, dtype: torch.dtype, rank: int = 0, size: int = 1) -> None:
        super().__init__()
        self.config, self.rank, self.size = config, rank, size
        self.heads = config.num_attention_heads // size
        self.kv_heads = max(config.num_key_value_heads // size, 1)
        hidden, inner, head = config.hidden_size, config.intermediate_size // size, config.head_dim
        vocabulary = -(-config.vocab_size // (64 * size)) * 64
        shapes = {
            "input_layernorm": [hidden],
            "qkv_proj": [(self.heads + 2 * self.kv_heads) * head, hidden],
            "o_proj": [hidden, self.heads * head],
            "post_attention_layernorm": [hidden],
            "gate_up_proj": [2 * inner, hidden],
            "down_proj": [hidden, inner],
        }
        self.layers = nn.ModuleList(
            nn.ParameterDict(
                {name: parameter(*shape, dtype=dtype) for name, shape in shapes.items()}
            )
            for _ in range(config.num_hidden_layers)
        )
        self.norm = parameter(hidden, dtype=dtype)
        self.embed_tokens = self.lm_head = parameter(vocabulary, hidden, dtype=dtype)
        if not config.tie_word_embeddings:
            self.lm_head = parameter(vocabulary, hidden, dtype=dtype)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, loaded in weights:
            *path, kind, _ = name.split(".")
            if "layers" in path:
                self._load_into_layer(self.layers[int(path[2])], kind, loaded)
            elif kind == "norm":
                self.norm.data.copy_(loaded)
            elif kind == "embed_tokens" or not self.config.tie_word_embeddings:
                table = getattr(self, kind).data
                rows = loaded[self.rank * len(table) : (self.rank + 1) * len(table)]
                table[: len(rows)].copy_(rows)
                table[len(rows) :].fill_(0)

    def _load_into_layer(self, layer: Any, kind: str, loaded: torch.Tensor) -> None:
        if kind in ("q_proj", "k_proj", "v_proj"):
            sizes = [heads * self.config.head_dim for heads in (self.heads, *[self.kv_heads] * 2)]
            part = layer["qkv_proj"].data.split(sizes)["qkv".index(kind[0])]
            replicas = self.size * len(part) // len(loaded)
            part.copy_(loaded.narrow(0, self.rank // replicas * len(part), len(part)))
        elif kind in ("gate_proj", "up_proj"):
            part = layer["gate_up_proj"].data.chunk(2)[kind == "up_proj"]
            part.copy_(loaded.chunk(self.size)[self.rank])
        elif kind in ("o_proj", "down_proj"):
            layer[kind].data.copy_(loaded.chunk(self.size, dim=1)[self.rank])
        else:
            layer[kind].data.copy_(loaded)

    def forward(self, tokens: torch.Tensor, cache: Cache) -> torch.Tensor:
        """Gives the next token's logits. Pass the prompt first, and then one token at a time.

        It runs only without tensor parallelism.
        """
        past = cache[0][0].shape[2] if cache else 0
        turn = self._rotation(past, tokens.shape[1])
        x = self.embed_tokens[tokens]
        for number, layer in enumerate(self.layers):
            qkv = F.linear(self._normed(x, layer["input_layernorm"]), layer["qkv_proj"])
            heads = qkv.unflatten(2, (-1, self.config.head_dim)).transpose(1, 2)
            q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], dim=1)
            q, k = (rotated(one, *turn) for one in (q, k))
            if past:
                k, v = (torch.cat(pair, dim=2) for pair in zip(cache[number], (k, v), strict=True))
            cache[number : number + 1] = [(k, v)]
            seen = F.scaled_dot_product_attention(q, k, v, is_causal=not past, enable_gqa=True)
            x = x + F.linear(seen.transpose(1, 2).flatten(2), layer["o_proj"])
            normed = self._normed(x, layer["post_attention_layernorm"])
            gate, up = F.linear(normed, layer["gate_up_proj"]).chunk(2, dim=2)
            x = x + F.linear(F.silu(gate) * up, layer["down_proj"])
        logits = F.linear(self._normed(x[:, -1], self.norm), self.lm_head)
        return logits[:, : self.config.vocab_size].float()

    def _normed(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.config.rms_norm_eps).to(x) * weight

    def _rotation(self, first: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        size, base = self.config.head_dim, self.config.rope_parameters["rope_theta"]
        angles = torch.arange(first, first + count)[:, None] / base ** (
            torch.arange(0, size, 2) / size
        )
        return angles.cos().to(self.norm), angles.sin().to(self.norm)


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
