"""The parameters that no source fills, which an update must leave as they are."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..._errors import plan_error
from ..._globs import GlobSet
from ._load_plan import LoadPlan
from ._release import vllm_interface
from ._twin import own_tensor

with vllm_interface():
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

_PLAIN_METHODS = (type(None), UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
_SAMPLES = 256
_PROCESSED = (
    "vLLM would process this kept parameter a second time, by repacking or quantising it; publish "
    "it too, or start the engine with VLLM_RELOAD_MODE=layerwise"
)


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]


class KeptParameters:
    def __init__(self, model: Any, plan: LoadPlan, keep: GlobSet, is_direct: bool) -> None:
        self._model = model
        self.names = [name for name in plan.unfilled if name in keep]
        filled_layers = {_layer_of(name) for name in plan.filled}
        for name in self.names:
            if is_direct and not self._is_plain(name, plan.forms[name]):
                raise plan_error(name, _PROCESSED)
            if not is_direct and _layer_of(name) in filled_layers:
                raise plan_error(
                    name,
                    "vLLM rebuilds its layer from the tensors that are loaded, so it cannot be "
                    "kept alone; keep every parameter of that layer, or publish them all",
                )

    def check_have_values(self, intact: Iterable[str]) -> None:
        """`intact` has globs of the parameters that the engine has loaded, and not discarded."""
        with_values = GlobSet(intact)
        for name in self.names:
            if name not in with_values:
                raise plan_error(
                    name,
                    "no source fills it, and the engine has no values to keep; publish it too, or "
                    "for a sleep list it in sleep_preserve_parameter_names",
                )

    def samples(self) -> list[torch.Tensor]:
        rows = (own_tensor(self._model, name).detach().flatten() for name in self.names)
        return [one[:: len(one) // _SAMPLES + 1].clone().view(torch.uint8) for one in rows]

    def check_equal(self, before: Sequence[torch.Tensor]) -> None:
        """A platform may repack even a plain layer."""
        for name, old, new in zip(self.names, before, self.samples(), strict=True):
            if not torch.equal(old, new):
                raise plan_error(name, _PROCESSED)

    def _is_plain(self, name: str, form: Any) -> bool:
        live, layer = own_tensor(self._model, name), self._model.get_submodule(_layer_of(name))
        return (
            type(getattr(layer, "quant_method", None)) in _PLAIN_METHODS
            and not getattr(form, "fill_on_reload", False)
            and live is not None
            and (live.shape, live.stride(), live.dtype) == (form.shape, form.stride(), form.dtype)
        )
