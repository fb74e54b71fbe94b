"""A module as a destination, which ends up as `load_state_dict` would leave it.

Bytes land in its own tensors wherever loading would only copy them there. The rest land in staging
tensors, and `load_state_dict` runs.
"""

import glob
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ._destinations import Landing, Layout, Offered, needs_staging
from ._errors import ArgumentError, PlanError, plan_error
from ._globs import GlobSet
from ._overflow import overflow_error, overflow_of
from ._staging import (
    PLAIN,
    Staged,
    StagingDestination,
    source_of,
    target_of,
    unread_beside,
    writing_to,
)
from ._weights import (
    EXTRA_STATE,
    LocalShard,
    is_sparse_or_quantized,
    local_tensor,
    own_tensors,
    parts_of_module,
    places_of,
    state_of,
)
from ._wrappers import (
    SPARE,
    Names,
    is_instance,
    is_within,
    key_prefix,
    merged_adapters,
    prefix_among,
    unwrapped,
)

_Module = torch.nn.Module
# Their loading code renames keys, reshards or upgrades old files, and changes no value.
_ONLY_COPYING = {
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
    "torch.distributed.fsdp._fully_shard._fsdp_param",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
}


def _does_more_than_copy(*functions: Any) -> bool:
    return any(getattr(one, "__module__", None) not in _ONLY_COPYING for one in functions)


def _is_overridden(method: Any, usual: Any) -> bool:
    return getattr(method, "__func__", None) is not usual


def _transforms(part: Any) -> bool:
    """Whether code of its own sees the state dict before the tensors are copied."""
    method, hooks = part._load_from_state_dict, part._load_state_dict_pre_hooks
    if hooks and _does_more_than_copy(*hooks.values()):
        return True
    if not _is_overridden(method, _Module._load_from_state_dict):
        return False
    return hasattr(method, "__wrapped__") or _does_more_than_copy(method)


def _derives(part: Any) -> bool:
    """Whether code of its own runs after the tensors are copied."""
    hooks = part._load_state_dict_post_hooks
    return bool(hooks) and _does_more_than_copy(*hooks.values())


def _form_of(value: Any) -> Any:
    """What a staging tensor is modelled on. It keeps no whole copy that a hook has made."""
    if not isinstance(value, torch.Tensor | LocalShard) or torch.nn.parameter.is_lazy(value):
        return None
    if isinstance(value, LocalShard) or type(value) not in PLAIN:
        return value
    return torch.empty(
        0, dtype=torch.uint8 if value.is_quantized else value.dtype, device=value.device
    )


class _CastWatch(TorchFunctionMode):  # type: ignore[misc]
    """Checks the copies of `load_state_dict`, whose values hooks may have scaled or renamed.

    It only notes a failure, since loading may be collective, and rewords what it catches.
    """

    def __init__(self, root: Any) -> None:
        super().__init__()
        self._root = root
        self.failure: ArgumentError | None = None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.Tensor.copy_, torch.Tensor.module_load) and not self.failure:
            target, source = args[0], args[1] if len(args) > 1 else kwargs.get("other")
            if torch.is_tensor(source) and (value := overflow_of(source, target)) is not None:
                self.failure = overflow_error(self._name_of(target), value, target)
        return result

    def _name_of(self, target: Any) -> str:
        for key, one in *self._root.named_parameters(), *self._root.named_buffers():
            if one is target or places_of(one) == places_of(target):
                return Names(self._root).of_key(key)
        return f"{type(self._root).__name__}.*"


class ModuleDestination(StagingDestination):
    def __init__(self, module: Any, ignore: Sequence[str]) -> None:
        self._root = unwrapped(module)
        self._ignore = GlobSet(ignore)
        # How names begin, by the module's path. The two sets have such prefixes too.
        self._prefixes: dict[str, str] = {}
        self._transforming: set[str] = set()
        self._deriving: set[str] = set()
        # Names that are staged on their own, and those that the sources need not have.
        self._singles: set[str] = set()
        self._optional: set[str] = set()
        # The keys of `load_state_dict` by name, and how they begin by prefix.
        self._keys: dict[str, str] = {}
        self._key_prefixes: dict[str, str] = {}
        # Names as a PEFT model's own state dict has them, which a source may use instead.
        self._long_names: dict[str, str] = {}
        tensors = self._survey()
        self._byte_sized = {name for name, one in tensors.items() if one.dtype.itemsize == 1}
        self._runs_load = bool(self._transforming or self._deriving or self._singles)
        self.depends_on_sources = self._runs_load or bool(self._optional)
        # A hook may give a parameter other storage. Bytes then go on landing in the old one.
        with torch.inference_mode(False):
            self._aliases = {
                name: one.detach()
                for name, one in tensors.items()
                if is_within(name, self._deriving) and not self._is_staged(name)
            }
        self._forms: dict[str, Any] = {}
        self._metadata = None
        self._left_alone: set[str] = set()
        self._hooked_late: str | None = None
        self._has_adapters = False
        super().__init__(self._direct_tensors, self._root)
        self.changes = [glob.escape(prefix) + "*" for prefix in sorted(self._deriving)]
        self._device = next((one.device for one in tensors.values() if not one.is_meta), "cpu")
        if self._runs_load:
            self.gpus |= {one.device.index for one in tensors.values() if one.is_cuda}
            self._survey_state_dict()

    def _survey(self) -> dict[str, Any]:
        names, long_names = Names(self._root), Names(self._root, keeps_peft=True)
        tensors = {}
        if _is_overridden(self._root.load_state_dict, _Module.load_state_dict):
            self._transforming.add("")
        for path, part in parts_of_module(self._root):
            prefix, _, is_adapter = names.prefix(path)
            self._prefixes[path] = prefix
            long_prefix = long_names.prefix(path).text
            keys = self._key_prefixes[prefix] = key_prefix(path)
            self._transforming.update([prefix] * _transforms(part))
            self._deriving.update([prefix] * _derives(part))
            own = dict(own_tensors(part))
            for last, tensor in own.items():
                name = prefix + last
                tensors[name], self._keys[name] = tensor, keys + last
                if is_sparse_or_quantized(tensor) or needs_staging(tensor):
                    self._singles.add(name)
                if SPARE in name or (is_adapter and name in self._ignore):
                    self._optional.add(name)
            if type(part).set_extra_state is not _Module.set_extra_state:
                self._singles.add(prefix + EXTRA_STATE)
                self._keys[prefix + EXTRA_STATE] = keys + EXTRA_STATE
            if long_prefix != prefix:
                self._long_names |= {
                    prefix + last: long_prefix + last for last in [*own, EXTRA_STATE]
                }
        # Of tied names, the last to be loaded decides, so all are staged or none.
        staged = {id(one) for name, one in tensors.items() if self._is_staged(name)}
        self._singles.update(
            name
            for name, one in tensors.items()
            if id(one) in staged and not is_within(name, self._transforming)
        )
        return tensors

    def _survey_state_dict(self) -> None:
        names, long_names = Names(self._root), Names(self._root, keeps_peft=True)
        state = self._root.state_dict()
        self._metadata = getattr(state, "_metadata", None)
        for key, value in state.items():
            if self._is_staged(name := names.of_key(key)):
                self._keys[name], self._forms[name] = key, _form_of(value)
                if (long_name := long_names.of_key(key)) != name:
                    self._long_names[name] = long_name

    def _is_staged(self, name: str) -> bool:
        return name in self._singles or is_within(name, self._transforming)

    def _direct_tensors(self) -> dict[str, Any]:
        found = dict(self._aliases)
        self._hooked_late = None
        for path, part in parts_of_module(self._root):
            self._has_adapters |= "merged_adapters" in vars(part)
            if (prefix := self._prefixes.get(path)) is None:
                prefix = self._prefixes[path] = Names(self._root).prefix(path).text
            if self._runs_load and is_within(prefix, self._transforming):
                continue
            is_deriving = self._runs_load and is_within(prefix, self._deriving)
            if (part._load_state_dict_pre_hooks and _transforms(part)) or (
                part._load_state_dict_post_hooks and not is_deriving and _derives(part)
            ):
                self._hooked_late = prefix
            if (part._parameters or part._buffers) and not is_deriving:
                for last, tensor in own_tensors(part):
                    if (name := prefix + last) not in self._singles:
                        found[name] = tensor
        return found

    def complaint(self) -> PlanError | None:
        complaint = super().complaint()
        if self._hooked_late is None:
            return complaint
        return plan_error(
            f"{self._hooked_late}*",
            "its module has been given a load hook since the Subscriber was made; make a new one",
        )

    def may_hold_codes(self, name: str) -> bool:
        return name in self._byte_sized or f"{name}_packed" in self._byte_sized

    def layout(self, offered: Offered) -> Layout:
        forms = {name: (dtype, shape) for name, dtype, shape in offered}
        short_names = {long: name for name, long in self._long_names.items()}
        layout, found = {}, set()
        for source in forms:
            target = target_of(source)
            if target != source and target in forms:
                continue
            name = short_names.get(target, target)
            if self._is_staged(name):
                is_own = name in self._forms or name in self._singles
                if is_own or not (SPARE in name or target in self._ignore):
                    chosen = source_of(source, self._forms.get(name), forms)
                    layout[chosen] = forms[chosen]
            elif name in self._optional:
                layout[source] = forms[source]
            found.add(name)
        for name in sorted(self._singles - found - self._optional):
            if not (name in self._ignore or is_within(name, self._transforming)):
                raise plan_error(name, "no source offers it; publish it, or list it in ignore")
        return layout

    def prepare(self, layout: Layout) -> Landing:
        short_names = {long: name for name, long in self._long_names.items()}
        wanted = {short_names.get(source, source) for source in layout}
        tensors = {
            name: one
            for name, one in self._watch.last_read.items()
            if name in wanted or name not in self._optional
        }
        # Names with one view are tied, and the core takes whichever a source offers.
        for name, long_name in self._long_names.items():
            if name in tensors and long_name not in self._keys:
                tensors[long_name] = tensors[name]
        staged = {}
        for source, form in layout.items():
            target = target_of(source)
            if self._is_staged(name := short_names.get(target, target)):
                own = self._forms.get(name) if target == source else None
                staged[name] = Staged(own, *form, self._device if target == source else "cpu")
                tensors[source] = staged[name].value
        return Landing(self._list(tensors), staged, unread_beside(layout))

    def _key_of(self, name: str) -> str:
        if name in self._keys:
            return self._keys[name]
        prefix = prefix_among(name, self._key_prefixes) or ""
        return self._key_prefixes.get(prefix, "") + name.removeprefix(prefix)

    def load(self, staged: Mapping[str, Any]) -> bool:
        for name in sorted(merged_adapters(self._root)) if self._has_adapters else ():
            if f"{name}weight" not in self._ignore:
                raise plan_error(
                    f"{name}*",
                    "it is merged, so the model would not apply it to the weights that have "
                    "arrived; call unmerge_adapter() before the pull",
                )
        if not self._runs_load:
            return False
        self._left_alone = {
            name
            for name in self._forms.keys() - staged.keys()
            if name in self._optional or name in self._ignore
        }
        with writing_to([*self._root.parameters(), *self._root.buffers()]):
            # Copying a tensor to itself does nothing.
            values = dict(self._watch.last_read)
            if self._left_alone:
                own = state_of(self._root)
                values |= {name: own[name] for name in self._left_alone}
            values |= {name: one.take() for name, one in staged.items()}
            state: Any = OrderedDict((self._key_of(name), one) for name, one in values.items())
            state._metadata = self._metadata
            with _CastWatch(self._root) as casts:
                self._load_state_dict(state)
            if casts.failure:
                raise casts.failure
        # PyTorch only warns that a copy to the meta device does nothing.
        for key, one in self._root.named_parameters():
            if one.is_meta and (name := Names(self._root).of_key(key)) not in self._ignore:
                raise plan_error(name, "it is on the meta device; allocate it first")
        return True

    def _load_state_dict(self, state: Any) -> None:
        mend = "make the two models agree, or list it in ignore"
        try:
            result = self._root.load_state_dict(state)
        except RuntimeError as failure:
            heading, _, details = str(failure).partition("\n")
            key = re.search(r'"([^"]+)"|size mismatch for (\S+):', details)
            if not (key and heading.startswith("Error(s) in loading state_dict")):
                raise
            name = Names(self._root).of_key(key[1] or key[2])
            said = " ".join(details.split())[:500].rstrip(".")
            raise plan_error(name, f"load_state_dict refuses it ({said}); {mend}") from failure
        for kind in "missing", "unexpected":
            for key in getattr(result, f"{kind}_keys", ()):
                name = Names(self._root).of_key(key)
                if name not in self._ignore:
                    raise plan_error(name, f"load_state_dict finds it {kind}; {mend}")

    def _loaded_values(self) -> Mapping[str, Any]:
        if not self._runs_load:
            return {}
        fsdp = "torch.distributed.fsdp", "FullyShardedDataParallel"
        if any(is_instance(part, *fsdp) for part in self._root.modules()):
            # Its state dict is a collective operation.
            names, parameters = Names(self._root), self._root.named_parameters()
            return {names.of_key(key): local_tensor(one) for key, one in parameters}
        return {
            name: one
            for name, one in state_of(self._root).items()
            if (self._is_staged(name) and name not in self._left_alone)
            or (name in self._aliases and places_of(one) != places_of(self._aliases[name]))
        }
