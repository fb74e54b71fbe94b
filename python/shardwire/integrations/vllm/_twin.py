"""A copy of a vLLM model with no parameter memory, on which its loader runs without harm."""

import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ._release import vllm_interface

with vllm_interface():
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
    from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS
    from vllm.model_executor.model_loader.reload.sanitize import layer_ref_sentinel


class Region(NamedTuple):
    """A strided part of a parameter or buffer in its checkpoint layout, counted in `dtype`."""

    name: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def tensor_finder(model: Any, name: str) -> Callable[[], Any]:
    """It gives the parameter or buffer that has the name at that time, or None."""
    path, _, last = name.rpartition(".")
    module = model.get_submodule(path)
    return lambda: module._parameters.get(last, module._buffers.get(last))


def own_tensor(model: Any, name: str) -> Any:
    return tensor_finder(model, name)()


def _storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _rebound(value: Any, live: Any, twin: Any) -> Any:
    if getattr(value, "__name__", "") == "online_process_loader":
        # This wrapper would note the load in the live layer, and process that.
        value = inspect.unwrap(value, stop=lambda one: one.__name__ != "online_process_loader")
    if isinstance(value, MethodType) and value.__self__ in (live, layer_ref_sentinel):
        return MethodType(value.__func__, twin)
    return value


def _checkpoint_parameters(module: Any) -> dict[str, Any]:
    """Processing may have reshaped, dropped or added some since vLLM recorded them."""
    recorded, _ = get_layerwise_info(module).restore_metadata
    kept = {
        name: one for name, one in module._parameters.items() if one is None or name in SKIP_TENSORS
    }
    return {**kept, **recorded}


class Twin:
    """Its parameters are on the meta device, in their checkpoint layout, and none are tied."""

    def __init__(self, live: Any) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        """The parameters and persistent buffers."""
        self.first_names: dict[str, str] = {}
        """For each of them, the first name of the live tensor, which tied ones share."""
        self._seen: dict[object, str] = {}
        self._live_storages: set[int] = set()
        self.model = self._copy_module(live, "")
        self._names = {_storage_id(one): name for name, one in self.tensors.items()}
        # vLLM traces only a model that is in a direct reload, which this one always can be.
        vars(self.model).update(_ckpt_param_names=frozenset(), _direct_reload_begun=True)

    def region_of(self, view: torch.Tensor) -> Region | None:
        if (name := self._names.get(_storage_id(view))) is None:
            return None
        return Region(name, view.dtype, view.storage_offset(), tuple(view.shape), view.stride())

    def is_live(self, tensor: torch.Tensor) -> bool:
        return _storage_id(tensor) in self._live_storages

    def _copy_module(self, live: Any, prefix: str) -> Any:
        twin = object.__new__(type(live))
        state = vars(twin)
        state.update({key: _rebound(one, live, twin) for key, one in vars(live).items()})
        # vLLM keeps these on the live model, to record what an update has loaded.
        state.pop("load_weights", None)
        state.pop("_loaded_params", None)
        state["quantizes_on_load"] = False
        for one in (*vars(live).values(), *live._parameters.values(), *live._buffers.values()):
            if isinstance(one, torch.Tensor):
                self._live_storages.add(_storage_id(one))
        state["_parameters"] = {
            name: None if one is None else self._copy_tensor(one, live, twin, prefix, name)
            for name, one in _checkpoint_parameters(live).items()
        }
        state["_buffers"] = {
            name: one
            if one is None or name in live._non_persistent_buffers_set
            else self._copy_tensor(one, live, twin, prefix, name)
            for name, one in live._buffers.items()
        }
        state["_non_persistent_buffers_set"] = set(live._non_persistent_buffers_set)
        state["_modules"] = {
            name: None if child is None else self._copy_module(child, f"{prefix}{name}.")
            for name, child in live._modules.items()
        }
        return twin

    def _copy_tensor(self, form: Any, live: Any, twin: Any, prefix: str, name: str) -> Any:
        if name in live._buffers:  # Loaders read some, such as the map of experts.
            made = form.detach().clone()
        else:
            made = torch.empty_strided(form.shape, form.stride(), dtype=form.dtype, device="meta")
        made.__class__ = type(form)
        vars(made).update({key: _rebound(one, live, twin) for key, one in vars(form).items()})
        made._ckpt = None  # vLLM traces only into tensors that have this attribute.
        self.tensors[prefix + name] = made
        now = own_tensor(live, name)
        identity = (id(live), name) if now is None else id(now)
        self.first_names[prefix + name] = self._seen.setdefault(identity, prefix + name)
        return made


class WriteRecorder(TorchDispatchMode):  # type: ignore[misc]
    """Notes what a loader writes to the twin, and keeps it from writing to the live model."""

    def __init__(self, twin: Twin) -> None:
        super().__init__()
        self.writes: list[tuple[Region, Any]] = []
        """Each has the constant that was written, or None if that is not known."""
        self._twin = twin

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        if name in ("_local_scalar_dense", "equal") and any(map(_lacks_values, args)):
            return True if name == "equal" else 1
        for target in _written_by(operation, args, kwargs or {}):
            if self._twin.is_live(target):
                return target
            if (region := self._twin.region_of(target)) and target.numel():
                self.writes.append((region, _constant_of(name, args)))
        return operation(*args, **(kwargs or {}))


def _lacks_values(value: Any) -> bool:
    """vLLM's traces handle their own operations, so they do not count."""
    return isinstance(value, torch.Tensor) and value.is_meta and not hasattr(value, "_sink")


def _written_by(operation: Any, args: Any, kwargs: Any) -> Iterator[torch.Tensor]:
    for place, one in enumerate(operation._schema.arguments):
        value = args[place] if place < len(args) else kwargs.get(one.name)
        if one.alias_info and one.alias_info.is_write and isinstance(value, torch.Tensor):
            yield value


def _constant_of(operation: str, args: Any) -> Any:
    if operation == "zero_":
        return 0
    if operation not in ("fill_", "copy_"):
        return None
    if not isinstance(args[1], torch.Tensor):
        return args[1]
    return None if args[1].is_meta else args[1].clone()
