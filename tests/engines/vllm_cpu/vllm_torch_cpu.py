"""Plain PyTorch in place of the CPU kernels that vLLM's CUDA wheel lacks.

The code that loads weights stays vLLM's own.
"""

import os

import torch
import torch.nn.functional as F


def platform():
    return "vllm_torch_cpu_platform.TorchCpuPlatform"


def repacks():
    """Whether experts take FlashInfer's format, which has up before gate in the same shape."""
    return "TEST_BED_REPACKS" in os.environ


def _choose_expert_format():
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method

    convert = method.convert_to_unquantized_kernel_format

    def convert_as_chosen(backend, **weights):
        return convert(type(backend).FLASHINFER_CUTLASS if repacks() else backend, **weights)

    method.convert_to_unquantized_kernel_format = convert_as_chosen


def _map_experts_to_local_ones():
    """vLLM's CPU experts accept expert parallelism, and then give their kernel the global ids."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    apply = CPUUnquantizedExperts.apply

    def apply_locally(self, *, topk_ids, expert_map, **others):
        local = topk_ids if expert_map is None else expert_map[topk_ids]
        return apply(self, topk_ids=local, expert_map=expert_map, **others)

    CPUUnquantizedExperts.apply = apply_locally


def _add_uneven_collectives():
    """Data-parallel engines need them to share their experts."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    def all_gatherv(self, tensors, dim=0, sizes=None):
        if not isinstance(tensors, torch.Tensor):
            return [all_gatherv(self, one, dim) for one in tensors]
        parts = [None] * self.world_size
        torch.distributed.all_gather_object(parts, tensors, self.cpu_group)
        return torch.cat(parts, dim)

    def reduce_scatterv(self, tensor, dim=-1, sizes=None):
        total = self.all_reduce(tensor.clone())
        parts = total.split(sizes, dim) if sizes else total.chunk(self.world_size, dim)
        return parts[self.rank_in_group]

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv


def let_worker_sleep(worker):
    """vLLM's CPU worker ignores sleep. With this it treats the weights as the GPU's worker does."""
    from vllm.model_executor.model_loader.base_loader import get_bound_model_loader

    model = worker.get_model()

    def sleep(level):
        get_bound_model_loader(model).on_sleep(level)
        for one in model.parameters() if level == 2 else ():
            one.data.fill_(torch.nan)

    worker.sleep = sleep
    worker.wake_up = lambda tags: get_bound_model_loader(model).on_wake_up(tags)


def _rows(idx, start):
    s = start.tolist()
    return [(b, r, s[b], s[b + 1]) for b, r in enumerate(idx.tolist())]


def gather_block_table_cpu(table, out, idx, num_blocks, _):
    for b, r in enumerate(idx.tolist()):
        out[b, : num_blocks[r]] = table[r, : num_blocks[r]]


def compute_slot_mapping_cpu(table, slots, idx, start, pos, size, enabled, pad):
    slots.fill_(pad)
    for _, r, s, e in _rows(idx, start) if enabled else ():
        slots[s:e] = table[r, pos[s:e] // size] * size + pos[s:e] % size


def prepare_prefill_inputs_cpu(ids, nxt, idx, start, tokens, prefill, done):
    for _, r, s, e in _rows(idx, start):
        if done[r] < prefill[r]:
            ids[s:e] = tokens[r, done[r] : done[r] + e - s]


def get_prompt_logprobs_token_ids_cpu(n, start, idx, done, tokens):
    out = torch.zeros(n, dtype=torch.int64)
    for _, r, s, e in _rows(idx, start):
        out[s:e] = tokens[r, done[r] + 1 : done[r] + 1 + e - s]
    return out


def prepare_pos_seq_lens_cpu(idx, start, done, pos, lens):
    lens.zero_()
    for b, r, s, e in _rows(idx, start):
        lens[b], pos[s:e] = done[r] + e - s, done[r] + torch.arange(e - s)


def prepare_mrope_positions_cpu(pos, prefill_pos, delta, idx, start, prefill, done):
    d = pos.shape[0]
    for _, r, s, e in _rows(idx, start):
        at = done[r] + torch.arange(e - s)
        pos[:, s:e] = prefill_pos[d * r : d * r + d, at] if done[r] < prefill[r] else at + delta[r]


def combine_sampled_and_draft_tokens_cpu(ids, idx, last, start, lens, prefill, *_):
    for b, r, _s, e in _rows(idx, start):
        if lens[b] > prefill[r]:
            ids[e - 1] = last[r].item()
    return start[1 : len(idx) + 1].long() - 1


def post_update_cpu(idx, done, last, counts, sampled, n, rejected, start, tokens, total):
    for b, r in enumerate(idx.tolist()):
        if r < 0:
            continue
        for token in sampled[b, : n[b]].tolist():
            last[r] = tokens[r, total[r]] = token
            total[r] += 1
            if counts is not None:
                counts[r, token] += 1
        done[r] += (0 if start is None else start[b + 1] - start[b]) - rejected[b]


def gumbel_sample_cpu(logits, idx, temperature, seeds, pos, apply_temperature, *_):
    out = logits.argmax(-1)
    for i, r in enumerate(idx.tolist()):
        if t := float(temperature[r]):
            g = torch.Generator().manual_seed(hash((int(seeds[r]), int(pos[i]))) % 2**63)
            p = (logits[i].float() / (t if apply_temperature else 1)).softmax(-1)
            out[i] = p.multinomial(1, generator=g)
    return out


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(k, v, kc, vc, slots, *_, **__):
    ok = (slots >= 0).nonzero()[:, 0]
    block, at = slots[ok] // kc.shape[2], slots[ok] % kc.shape[2]
    kc[block, :, at], vc[block, :, at] = k[ok], v[ok]


def cpu_attention_with_kv_cache(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    sliding_window,
    block_table,
    softcap,
    s_aux,
    **_,
):
    for b, _, s, e in _rows(seq_lens[: len(query_start_loc) - 1], query_start_loc):
        n, size = int(seq_lens[b]), key_cache.shape[2]
        at = torch.arange(n)
        k, v = (
            c[block_table[b, at // size], :, at % size]
            .float()
            .repeat_interleave(query.shape[1] // c.shape[1], 1)
            for c in (key_cache, value_cache)
        )
        w = torch.einsum("qhd,khd->hqk", query[s:e].float(), k) * scale
        w = softcap * (w / softcap).tanh() if softcap else w
        back = at[n - (e - s) :, None] - at
        w = w.masked_fill(
            (back < 0) | (back >= (sliding_window if sliding_window > 0 else n)), -torch.inf
        )
        if s_aux is not None:
            w = torch.cat([w, s_aux.float()[:, None, None].expand(-1, e - s, 1)], -1)
        output[s:e] = torch.einsum("hqk,khd->qhd", w.softmax(-1)[..., :n], v)


def mla_decode_kvcache_cpu(out, q, cache, scale, table, lens):
    for b, n in enumerate(lens.tolist()):
        at = torch.arange(n)
        kv = cache[table[b, at // cache.shape[1]], at % cache.shape[1]].float()
        out[b] = (q[b].float() @ kv.T * scale).softmax(-1) @ kv[:, : out.shape[-1]]


def cpu_prepack_moe_weight(weight, _):
    return weight


def cpu_fused_moe(out, x, w13, w2, b13, b2, weights, ids, act, _, skip_weighted=False):
    total = torch.zeros(x.shape)
    for e in range(len(w13)):
        rows, k = (ids == e).nonzero(as_tuple=True)
        h = F.linear(x[rows], w13[e], None if b13 is None else b13[e])
        if act == "swigluoai":
            gate, up = h[:, ::2].clamp(max=7), h[:, 1::2].clamp(-7, 7)
            h = (up + 1) * gate * (1.702 * gate).sigmoid()
        else:
            gate, up = h.chunk(2, 1)[:: -1 if repacks() else 1]
            h = F.silu(gate) * up
        h = F.linear(h, w2[e], None if b2 is None else b2[e]).float()
        total.index_add_(0, rows, h if skip_weighted else h * weights[rows, k, None])
    out.copy_(total)


def add_quantised_kernels():
    if "TEST_BED_QUANTISES" in os.environ:  # Importing the kernels takes seconds.
        from vllm_dequantising_kernels import register

        register()


def install():
    from vllm import _cpu_ops

    for name, one in globals().items():
        if name.startswith("cpu_") or name.endswith("_cpu"):
            setattr(_cpu_ops, name, one)
    _choose_expert_format()
    _map_experts_to_local_ones()
    _add_uneven_collectives()
    add_quantised_kernels()
    torch.ops._C.init_cpu_memory_env = lambda _: None
    if not hasattr(torch.accelerator, "_real_synchronize"):
        torch.accelerator._real_synchronize = torch.accelerator.synchronize
        torch.accelerator.synchronize = lambda *_: None
