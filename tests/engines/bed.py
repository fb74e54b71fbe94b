"""Tiny models, vLLM's engines for them, and the comparison of logprobs."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import torch
import transformers
from harness import wait_until

# The prompt is longer than a block of the prefix cache.
PROMPT = [(7 * place * place + 3 * place + 1) % 250 for place in range(140)]

# vLLM pads this vocabulary to 256.
SMALL = {
    "vocab_size": 250,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ROUTED = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
MODELS = {
    "llama": {},
    "gemma3_text": {"query_pre_attn_scalar": 32, "sliding_window": 64},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": ROUTED | {"num_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 64}
    | {"max_position_embeddings": 131072},
    "deepseek_v3": ROUTED
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 512, "head_dim": 64}
    | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 32}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
ENGINE = {
    "enforce_eager": True,
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 32 << 20,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": True,
    "weight_transfer_config": {"backend": "shardwire"},
}


def tiny_model(kind, seed=0, **changes):
    """Its norms and biases are random too, so that a tensor in the wrong place shows."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SMALL | MODELS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or name.endswith("bias"):
            tensor += 0.1 * torch.randn_like(tensor)
    return model.eval()


def saved(folder, kind, **changes):
    """A checkpoint with other weights than any trainer's."""
    tiny_model(kind, seed=99, **changes).save_pretrained(folder)
    return folder


def logprobs_of(model, tokens):
    """Of each token after the first."""
    with torch.no_grad():
        table = model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)
    return [float(table[place, token]) for place, token in enumerate(tokens[1:])]


@contextlib.contextmanager
def offline(folder, **options):
    import vllm
    from vllm_torch_cpu import add_quantised_kernels

    add_quantised_kernels()  # vLLM loads its plugins only for the first engine of a process.
    llm = vllm.LLM(str(folder), **ENGINE | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def post(url, body=None, data_parallel_rank=None):
    headers = {"Content-Type": "application/json"}
    headers["Authorization"] = f"Bearer {os.environ.get('VLLM_API_KEY')}"
    if data_parallel_rank is not None:
        headers["X-data-parallel-rank"] = str(data_parallel_rank)
    request = urllib.request.Request(url, json.dumps(body or {}).encode(), headers)
    with urllib.request.urlopen(request, timeout=600) as response:
        return json.load(response)


def wait_until_serving(server, url):
    def is_up():
        assert server.poll() is None, "vllm serve has ended"
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=60):
            return True

    wait_until(is_up, seconds=900)


@contextlib.contextmanager
def served(folder, env=None, **options):
    """Gives the URL of `vllm serve`, whose model is named "tiny"."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder]
    named = {"host": "127.0.0.1", "port": port, "served_model_name": "tiny"}
    for key, value in (ENGINE | named | options).items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            command += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    settings = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1", **(env or {})}
    server = subprocess.Popen(command, env=os.environ | settings, start_new_session=True)
    url = f"http://127.0.0.1:{port}"
    try:
        wait_until_serving(server, url)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def generate(engine, count=6, adapter=None, data_parallel_rank=None):
    """The tokens after the prompt, and their logprobs. It may use the prefix cache."""
    asked = {"temperature": 0, "max_tokens": count, "logprobs": 0, "ignore_eos": True}
    if isinstance(engine, str):
        asked |= {"model": adapter or "tiny", "prompt": PROMPT, "return_token_ids": True}
        asked |= {"return_tokens_as_token_ids": True}
        (choice,) = post(f"{engine}/v1/completions", asked, data_parallel_rank)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]
    import vllm

    (result,) = engine.generate(
        [{"prompt_token_ids": PROMPT}],
        vllm.SamplingParams(**asked),
        use_tqdm=False,
        lora_request=adapter,
    )
    (output,) = result.outputs
    pairs = zip(output.token_ids, output.logprobs, strict=True)
    return list(output.token_ids), [table[token].logprob for token, table in pairs]


def logprob_error(engine, reference, adapter=None, **options):
    """`reference(tokens)` gives the logprobs that the engine should have."""
    tokens, got = generate(engine, adapter=adapter, **options)
    wanted = reference(PROMPT + tokens)[len(PROMPT) - 1 :]
    assert len(got) == len(wanted) == 6
    return float((torch.tensor(got) - torch.tensor(wanted)).abs().max())


def call(engine, method, **request):
    """One of the calls of vLLM's weight transfer."""
    if isinstance(engine, str):
        try:
            return post(f"{engine}/{method}", request)
        except urllib.error.HTTPError as refusal:
            raise RuntimeError(refusal.read().decode()) from None
    return getattr(engine, method)(*([request] if request else []))


def connect(engine, handles, **more):
    sources = [one.to_bytes().hex() for one in handles]
    call(engine, "init_weight_transfer_engine", init_info={"sources": sources, **more})


def update(engine, version, **more):
    call(engine, "start_weight_update")
    call(engine, "update_weights", update_info={"version": version, **more})
    call(engine, "finish_weight_update")


def statuses(engine):
    if isinstance(engine, str):
        return post(f"{engine}/collective_rpc", {"method": "shardwire_status"})["results"]
    return engine.collective_rpc("shardwire_status")
