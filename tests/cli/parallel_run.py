"""Runs transformers' own code on the ranks' files, as a tensor-parallel engine would.

Each rank is a thread with a model that holds only its file's tensors. Nothing here reads a family
or the files' metadata: a linear layer that has lost inputs is followed by an all-reduce, and so is
a stack of experts that has lost anything.
"""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from models import load
from transformers import GenerationConfig, PreTrainedModel, core_model_loading
from transformers.pytorch_utils import Conv1D

# What attention modules know of their size, apart from the shapes of their weights.
DIVIDED_BY_TP = ["num_heads", "n_head", "num_attention_heads", "embed_dim", "split_size", "dim"]


def load_rank(whole, file):
    """Loads with `from_pretrained`, for its renaming and fusing, whatever the shapes are.

    Gives the model and the names of the parameters that the file has.
    """
    set_parameter = core_model_loading.set_param_for_module

    def set_in_any_shape(model, name, value, *rest):
        path, _, last = name.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(getattr(module, last, None), torch.nn.Parameter):
            setattr(module, last, torch.nn.Parameter(torch.empty_like(value, device="meta")))
        loaded.add(name)
        set_parameter(model, name, value, *rest)

    loaded = set()

    def keep_orientation(self, tensors, source_patterns, target_patterns, **options):
        """Qwen3-VL's experts would be transposed for not having the whole model's shape."""
        assert self.check_dims
        name = self.get_target_pattern(tensors, source_patterns, target_patterns)
        return {name: next(iter(tensors.values()))[0]}

    with (
        mock.patch.object(core_model_loading, "set_param_for_module", set_in_any_shape),
        mock.patch.object(core_model_loading.Transpose, "convert", keep_orientation),
    ):
        # The base class's method, since Qwen2.5-Omni's own also wants a file of voices.
        model = PreTrainedModel.from_pretrained.__func__(
            type(whole),
            None,
            config=copy.deepcopy(whole.config),
            state_dict=load(file),
            generation_config=GenerationConfig(),
            experts_implementation="eager",
        )
    return model.eval(), loaded


class Group:
    """Collectives between threads."""

    def __init__(self, size):
        self.values = [None] * size
        self.barrier = threading.Barrier(size, timeout=120)

    def all_gather(self, rank, value):
        self.values[rank] = value
        self.barrier.wait()
        gathered = list(self.values)
        self.barrier.wait()
        return gathered


def is_expert_stack(module):
    return type(module).__name__.endswith("Experts")


def resize_attention(module, whole, tp):
    for name in DIVIDED_BY_TP:
        if isinstance(getattr(module, name, None), int):
            setattr(module, name, getattr(module, name) // tp)
    groups = getattr(module, "num_key_value_groups", 1)
    if groups > 1:
        heads = whole.config.num_attention_heads
        module.num_key_value_groups = min(groups, heads // tp)
        module.num_key_value_heads = max(heads // groups // tp, 1)
    if hasattr(module, "qkv_proj"):  # Phi-3 reads its configuration in every call.
        module.config = copy.copy(module.config)
        module.config.num_attention_heads //= tp
    if getattr(module, "multi_query", True) is False:
        module.kv_heads //= tp


def restore_expert_numbers(module, whole, ep_rank):
    """Other ranks' experts become zeros, which add nothing."""
    for name, own in module.named_parameters():
        padded = own.new_zeros(len(whole.get_parameter(name)), *own.shape[1:])
        padded[ep_rank * len(own) :][: len(own)] = own
        own.data = padded


def shapes_of(module):
    return {name: one.shape for name, one in module.named_parameters()}


def parallelise(model, whole, everyone, tp_group, ep_rank, tp_rank, reached):
    """Adds the collectives. `reached` gets the names of the cut modules, with whether they ran."""
    tp = len(tp_group.values)

    def all_reduce(group, rank):
        return lambda module, inputs, output: sum(group.all_gather(rank, output))

    for name, module in model.named_modules():
        original = whole.get_submodule(name)
        if shapes_of(module) == shapes_of(original):
            continue
        if type(module).__name__.endswith("Attention"):
            resize_attention(module, original, tp)
        if list(module.children()) and not is_expert_stack(module):
            continue
        reached[name] = False
        module.register_forward_hook(lambda *_, name=name: reached.update({name: True}))
        inputs = 0 if isinstance(module, Conv1D) else 1
        if is_expert_stack(module):
            if len(module.down_proj) < len(original.down_proj):
                restore_expert_numbers(module, original, ep_rank)
            if hasattr(module, "down_proj_bias") and tp_rank > 0:
                module.down_proj_bias.data.zero_()
            module.register_forward_hook(all_reduce(everyone, ep_rank * tp + tp_rank))
        elif isinstance(module, torch.nn.Embedding) or name.endswith("lm_head"):
            for key, own in module.named_parameters():
                vocabulary = torch.cat(tp_group.all_gather(tp_rank, own))
                setattr(module, key, torch.nn.Parameter(vocabulary))
        elif not hasattr(module, "weight"):
            del reached[name]
        elif module.weight.shape[inputs] < original.weight.shape[inputs]:
            if module.bias is not None and tp_rank > 0:
                module.bias.data.zero_()
            module.register_forward_hook(all_reduce(tp_group, tp_rank))
        elif isinstance(module, Conv1D):
            module.nf = module.weight.shape[1]


def run_ranks(models, whole, tp, forward):
    """Gives each rank's output, and whether each cut module ran. Ranks count as in `ep=E,tp=T`."""
    everyone = Group(len(models))
    tp_groups = [Group(tp) for _ in range(len(models) // tp)]
    reached = {}

    @torch.no_grad()
    def run(rank):
        ep_rank, tp_rank = divmod(rank, tp)
        own = {}
        try:
            parallelise(models[rank], whole, everyone, tp_groups[ep_rank], ep_rank, tp_rank, own)
            return forward(models[rank])
        except Exception:
            for group in [everyone, *tp_groups]:
                group.barrier.abort()
            raise
        finally:
            reached.update(own)

    with ThreadPoolExecutor(len(models)) as pool:
        results = [pool.submit(run, rank) for rank in range(len(models))]
    for one in results:  # The others only saw the barrier break.
        if not isinstance(one.exception(), threading.BrokenBarrierError | None):
            raise one.exception()
    return [one.result() for one in results], reached
