"""One rank of a Megatron-Core trainer on gloo.

Values travel as NumPy's arrays, since Megatron refuses to unpickle PyTorch's tensors.
"""

import zlib

import megatron_on_cpu
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.utils import unwrap_model

import shardwire as sw
from shardwire.integrations import megatron

PADDED_VOCABULARY = 64

LLAMA = dict(
    num_layers=4,
    hidden_size=32,
    ffn_hidden_size=48,
    num_attention_heads=8,
    num_query_groups=2,
    kv_channels=8,
    normalization="RMSNorm",
    layernorm_epsilon=1e-6,
    gated_linear_unit=True,
    activation_func=torch.nn.functional.silu,
    add_bias_linear=False,
    hidden_dropout=0,
    attention_dropout=0,
    use_cpu_initialization=True,
    pipeline_dtype=torch.float32,
    transformer_impl="local",
    moe_grouped_gemm=False,
)


def whole_tensor(key, shape, seed):
    random = torch.Generator().manual_seed(zlib.crc32(f"{key} {seed}".encode()))
    return torch.randn(shape, generator=random) / 4 + ("norm" in key)


class Rank:
    def __init__(self, rank, size, folder):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        megatron_on_cpu.install()
        self.publisher = None

    def build(self, settings, tied=False, fused_norm_keys=True, ddp=None, model_options=None):
        if self.publisher:
            self.publisher.close()
        config = TransformerConfig(**LLAMA | settings)
        virtual = config.virtual_pipeline_model_parallel_size
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            config.tensor_model_parallel_size,
            config.pipeline_model_parallel_size,
            virtual,
            expert_model_parallel_size=config.expert_model_parallel_size,
            expert_tensor_parallel_size=config.expert_tensor_parallel_size,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0, inference_rng_tracker=True)
        self.stages = []
        for stage in range(virtual) if virtual else [None]:
            spec = get_gpt_decoder_block_spec(config, False, config.normalization, vp_stage=stage)
            if not fused_norm_keys:
                for layer in spec.layer_specs:
                    layer.submodules.sharded_state_dict_keys_map = {}
            model = GPTModel(
                config,
                spec,
                PADDED_VOCABULARY,
                max_sequence_length=16,
                pre_process=parallel_state.is_pipeline_first_stage(False, stage),
                post_process=parallel_state.is_pipeline_last_stage(False, stage),
                parallel_output=False,
                share_embeddings_and_output_weights=tied,
                vp_stage=stage,
                **{"position_embedding_type": "rope"} | (model_options or {}),
            )
            if config.bf16:
                model = Float16Module(config, model)
            if ddp is not None:
                model = DistributedDataParallel(config, DistributedDataParallelConfig(**ddp), model)
            self.stages.append(model.eval())
        self.optimizer = None

    def fill(self, seed):
        """Gives every tensor random values, the same in each replica, as loading would."""
        for model in unwrap_model(self.stages):
            state = model.sharded_state_dict()
            apply_factories(state)
            for one in nested_values(state):
                if isinstance(one, ShardedTensor):
                    sizes = (1,) * one.prepend_axis_num + tuple(one.local_shape)
                    box = tuple(
                        slice(a, a + n) for a, n in zip(one.global_offset, sizes, strict=True)
                    )
                    values = whole_tensor(one.key, one.global_shape, seed)[box]
                    one.data.detach().copy_(values.view(one.local_shape))

    def logits(self, tokens):
        """Megatron's own forward pass, one stage after another."""
        group = parallel_state.get_pipeline_model_parallel_group()
        hidden = None
        for model in self.stages:
            for rank in dist.get_process_group_ranks(group):
                passed = [None]
                if rank == dist.get_rank():
                    if hidden is not None:
                        unwrap_model(model).set_input_tensor(torch.from_numpy(hidden))
                    with torch.no_grad():
                        passed = [self._forward(model, tokens).numpy()]
                dist.broadcast_object_list(passed, rank, group)
                (hidden,) = passed
        return hidden

    @staticmethod
    def _forward(model, tokens):
        tokens, length = torch.from_numpy(tokens), tokens.shape[1]
        future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        return model(tokens, torch.arange(length).expand_as(tokens), future)

    def train(self, tokens, reads_weights=False):
        (model,) = self.stages
        if self.optimizer is None:
            config = OptimizerConfig(
                lr=0.05, clip_grad=0, use_distributed_optimizer=True, overlap_param_gather=True
            )
            self.optimizer = get_megatron_optimizer(config, self.stages)
        model.zero_grad_buffer()
        self.optimizer.zero_grad()
        self._forward(model, tokens).square().mean().backward()
        finalize_model_grads(self.stages)
        if reads_weights:
            self.weights()
        assert self.optimizer.step()[0]

    def offer(self, unwraps=False, **options):
        stages = self.stages if len(self.stages) > 1 else self.stages[0]
        stages = unwrap_model(stages) if unwraps else stages
        self.weights = megatron.weights(stages, **options)
        self.publisher = sw.Publisher(self.weights, snapshot=False)
        return self.publisher.handle

    def run_manual(self, code, vocab_size):
        """Gives the handles of all ranks, after two steps that each change every weight."""
        seeds = iter([1, 2])
        names = {"model": self.stages, "vocab_size": vocab_size, "steps": 2}
        exec(code, names := names | {"train_step": lambda: self.fill(next(seeds))})
        self.publisher = names["publisher"]
        return names["handles"]

    def publish(self, version):
        self.publisher.publish(version)

    def retract(self):
        self.publisher.retract()

    def copied_names(self):
        """Those that are offered from other memory than a parameter's."""
        own = {p.untyped_storage().data_ptr() for one in self.stages for p in one.parameters()}
        return [
            name
            for name, shards in self.weights().items()
            if any(one.tensor.untyped_storage().data_ptr() not in own for one in shards)
        ]

    def change_settings(self, **settings):
        """For those that Megatron accepts only with a GPU's libraries."""
        vars(self.stages[0].config).update(settings)

    def setting_names(self):
        return set(vars(self.stages[0].config))

    def add_parameter(self, path):
        owner, _, name = path.rpartition(".")
        setattr(self.stages[0].get_submodule(owner), name, torch.nn.Parameter(torch.ones(3)))

    def add_to_parameter(self, path, rank):
        if dist.get_rank() == rank:
            self.stages[0].get_parameter(path).detach().add_(1)

    def whole_tensors(self, shapes, seed):
        return {key: whole_tensor(key, shape, seed).numpy() for key, shape in shapes.items()}
