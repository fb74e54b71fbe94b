"""Updates the weights of vLLM engines from a trainer, and starts engines without a checkpoint.

Shardwire adds a weight transfer back end and a load format to vLLM 0.36. Both are named
`shardwire`, and vLLM finds them through entry points once the package is installed in the engine's
environment. Start the engine with `--weight-transfer-config '{"backend": "shardwire"}'`. Each of
its workers then fetches only its own shard from the trainer's ranks.

In the trainer, `WeightSync` updates a whole model and `AdapterSync` a LoRA adapter. Importing this
module does not import vLLM, so the trainer need not have it installed.

`vllm serve` accepts the calls only with `VLLM_SERVER_DEV_MODE=1`. It then accepts them from anyone
who can reach its port, so keep that port private. Across hosts, give the trainer and the engine a
reachable address in the `listen` setting, and the same `token`.

### vLLM's own calls

`WeightSync` makes these calls for you. To drive an engine yourself, call the methods of `vllm.LLM`
in this order. `vllm serve` takes the same bodies as JSON, in a POST to `/` and the method's name.

1. `init_weight_transfer_engine({"init_info": {...}})`, once for each set of sources.
2. `start_weight_update()`.
3. `update_weights({"update_info": {...}})`, which does the whole update.
4. `finish_weight_update()`.

The keys of `init_info` are:

- `sources`: a list with `handle.to_bytes().hex()` of each trainer rank's publisher. The handle of
  a checkpoint that `open_checkpoint` has opened works too.
- `ignore`: globs of the sources' tensors that are not part of the engine's model, such as a value
  head. By default there are none.
- `keep`: globs of vLLM's parameters that no source fills, by vLLM's names for them. By default
  there are none. See "Kept parameters" below.

Sending the same `init_info` again does nothing. A different one discards a staged version.

The keys of `update_info` are:

- `version`: the version to load. The engine waits until it is published. By default it is the
  newest.
- `stage`: if true, the call only begins to fetch `version`, which must be given, and the engine
  goes on decoding. The next update to that version applies it, or raises the stage's error. An
  update to another version, or another stage, discards it. By default it is false.
- `timeout`: seconds for each wait and each fetch. By default it is the engine's `timeout` setting.

### The status of an engine

`collective_rpc("shardwire_status")` returns one dict for each worker. Over HTTP, post
`{"method": "shardwire_status"}` to `/collective_rpc`. A server with several data-parallel engines
reports only on the first.

- `version`: the version that the worker holds. It is `None` if the weights came from elsewhere,
  such as files, or are incomplete.
- `is_whole`: false if a failed update or a sleep of level 2 has left the weights incomplete.
- `is_asleep`: whether the weights are asleep.
- `needs_pause`: whether the engine must be paused before it accepts an update.
- `changes`: how many times the weights or a synced adapter have begun to change.
- `stage`: `None` if nothing is staged, or else `"fetching"`, `"ready"`, `"failed"` or
  `"outdated"`. A stage is outdated if the sources now offer other tensors than the worker had
  planned for; stage that version again.
- `last_update`: for the last update that succeeded, its `seconds`, the `bytes_in_place` that
  landed straight in the parameters, and the `bytes_through_loader` that went through
  `load_weights`. It is empty before the first.

### What an update does

Each worker first runs vLLM's own `load_weights` on a copy of its model that has no parameter
memory. That shows which slice of which tensor goes where. The worker plans again whenever the
sources offer other tensors. The bytes then arrive in one of three ways:

- By default vLLM reloads directly into its parameters. Each tensor that the loader only copies
  then lands straight in its parameter. Afterwards vLLM repacks the parameters for its kernels, as
  it does after a start.
- With online quantisation, `enable_lora`, offloading or `VLLM_RELOAD_MODE=layerwise`, vLLM reloads
  layer by layer. The worker fetches its slices and passes them through `load_weights`, one layer
  after another.
- A tensor on which the loader computes is fetched whole, and passes through `load_weights`. With
  expert load balancing, every tensor does.

The whole update happens within `update_weights`, so no step of decoding sees a part of it, and the
engine needs no pause. The exception is data-parallel engines of a mixture of experts. They share
their experts, so they refuse an update unless they are paused. `WeightSync` pauses and resumes
them.

An update empties the prefix cache, and vLLM computes the running requests again with the new
weights. That also happens under a pause, since vLLM can empty the cache only when no request uses
it.

Putting an engine to sleep releases Shardwire's hold on the weights' memory and discards a staged
version. An engine refuses an update while its weights are asleep. A sleep of level 2 discards the
weights, so afterwards call `wake_up(tags=["weights"])` and update. The version that the engine had
before will do, if the trainer still offers it.

### Names

The trainer's tensors may have the names that they have in the checkpoint, or those that
transformers 5 gives them in memory, with its fused experts and other prefixes. The worker traces
transformers' own conversions for the engine's configuration, so nothing is copied to convert them.
A conversion that does more than move elements is a `PlanError`. In that case, publish a dict that
has the checkpoint's names and layouts.

### Quantised engines

An engine that has loaded a quantised checkpoint can follow a trainer that is not quantised. The
worker reads the format from the model's `quantization_config`, and the trainer's ranks quantise
their own shards, so only codes and scales travel. Layers that the engine fuses share their scale.
Layers that the engine keeps unquantised arrive as they are, and so do tensors that the sources
already have in the engine's format.

The formats depend on the `quant_method`:

- `fp8`, without a `scale_fmt`: blocks of 128 by 128 with float32 scales, or one scale per tensor.
- `compressed-tensors`, with one scheme for all weights: FP8 with a scale per tensor, per channel
  or per block of 128 by 128, and MXFP8, MXFP4 and NVFP4.

`shardwire reshard --quantize` writes such a checkpoint to start from. Give `WeightSync`
`deltas=True` to send only the codes that have changed.

### Kept parameters

An update leaves a parameter as it is if no source fills it and it matches a glob of `keep` or of
vLLM's `sleep_preserve_parameter_names`. In three cases the parameter would come out wrong, so the
update fails with a `PlanError`:

- vLLM reloads directly, and would repack or quantise the parameter a second time. Start the engine
  with `VLLM_RELOAD_MODE=layerwise`.
- vLLM reloads layer by layer, and the sources fill another parameter of the same layer. Keep the
  whole layer, or none of it.
- The parameter has no values, after a start with dummy weights, `reset_weights` or a sleep of
  level 2. Publish it. For a sleep, you can list it in `sleep_preserve_parameter_names` instead.

### When an update fails

The workers of one engine all apply an update, or all fail it. The engine goes on serving its old
weights in these cases:

- The version is no longer offered, it is not published in time, or its trainer is gone.
- The sources do not match the model. A tensor is missing, even if it is only one part of a fused
  parameter; a tensor has another shape, or no place in the model; or the engine ties its head to
  the embedding and the trainer does not. The error names the tensor.
- Anything fails during a stage.

In other cases the engine aborts its running requests and refuses new ones, so that it never
answers from wrong weights:

- An update that was not staged fails after its first byte was written, or vLLM's repacking fails.
  The engine serves again once an update or `reload_weights` has succeeded.
- The engine is woken after a sleep of level 2, and no update has succeeded since. It has no old
  weights, so the same applies.
- vLLM cannot empty its prefix cache, for example while a KV connector holds blocks. The engine has
  the new weights, and serves again as soon as the cache can be emptied.

vLLM has no hook by which a back end could empty the prefix cache or refuse requests. When vLLM
loads Shardwire's plug-in, the plug-in therefore wraps `collective_rpc` and `add_request` of
`EngineCore` and `LLMEngine`, and the method of each that ends a sleep. The wrappers change nothing
in an engine with another back end. If the installed vLLM lacks something that the plug-in needs,
the plug-in logs a warning, and only an engine that asks for Shardwire fails.

### LoRA

To serve an adapter beside an unchanged base model, use `AdapterSync`.

To serve merged weights, give `WeightSync` the PEFT model itself, and not its state dict. The
trainer merges and copies nothing. Its ranks offer the base weights, the LoRA factors and each
adapter's scaling, and each worker merges its own slices as PEFT 0.21 would. That covers linear
layers, embeddings, convolutions, stacked experts, `lora_bias`, `modules_to_save`, and any number of
active adapters.

The workers cannot merge DoRA and other variants of LoRA, other PEFT methods, trainable tokens, an
adapter on a quantised base, or an adapter on only one of two tied weights. Each is a `PlanError`
that says what to do. For variants and most other methods, call `merge_adapter()` before `update`,
and `unmerge_adapter()` after it. A model whose own tensors have `lora_A` in their names, as
Phi-4-multimodal's do, is refused.

### Starting a replica

With `--load-format shardwire`, an engine takes its first weights from a trainer or from a running
engine, so the model's folder needs only the configuration and the tokenizer. Give exactly one of
`sources` and `replica` in `model_loader_extra_config`:

- `sources`: the handles of a trainer's ranks, as in `init_info`. A version must be on offer while
  the engine starts, so give a `WeightSync` `snapshot=True`.
- `version` and `ignore`: only with `sources`, and as in `update_info` and `init_info`.
- `replica`: the URL of a running server that has the back end, or what `offer_weights` returns.
- `timeout`: seconds for each wait and each fetch, by default 300.

With `replica`, each new worker copies the weights of the running worker of the same rank, in the
layout that the kernels use, while the running engine goes on decoding. Both engines therefore need
the same release of vLLM, model, dtype, quantisation, kernels and parallelism. A difference is a
`PlanError` that names it. Two kernels may read the same bytes differently, so the new engine also
runs its linear and expert layers on a fixed input, and compares the outputs with the running
engine's. Given a URL, it tries up to three times if the running engine's weights change meanwhile.

An engine cannot be copied if it uses offloading or expert load balancing, or shares experts with
other data-parallel engines. Start the new one from the trainer instead.

In an engine with this load format, `reload_weights` without a path takes whatever the source has
by then. With a path it loads the files.

### Limits

- The weights of a draft model are not updated. With the load format, they come from its files.
- An engine in any other quantised format, such as AWQ or GPTQ, needs sources in that format.
- The trainer does not quantise a weight that first needs a transpose, or an adapter merged into
  it. That is a `PlanError`.
- To check that a tied head equals the embedding, a worker compares at most eight of their rows.
"""

from ._adapter_sync import AdapterSync
from ._clients import offer_weights
from ._weight_sync import WeightSync

__all__ = ["AdapterSync", "WeightSync", "offer_weights"]
