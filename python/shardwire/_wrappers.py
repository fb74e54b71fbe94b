"""The names of a module's tensors, without the parts that its wrappers add."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

SPARE = "$spare"
"""Marks the name of a tensor that only some subscribers need, and the others leave unread."""

# A state dict has none of these, and `load_state_dict` expects none.
_NOT_IN_KEYS = {"_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_dmp_wrapped_module"}
_ALWAYS_WRAPPED = {"_orig_mod", *_NOT_IN_KEYS}
_MAYBE_WRAPPED = {"module", "base_layer", "base_model", "model", *_ALWAYS_WRAPPED}
_SIGNS_OF_WRAPPERS = {"original_module", *_MAYBE_WRAPPED} - {"model"}


def is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: there is no instance of a class that nobody has imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_module(weights: object) -> bool:
    return is_instance(weights, "torch.nn", "Module")


def _is_data_parallel(module: Any) -> bool:
    return any(
        is_instance(module, "torch.nn.parallel", name)
        for name in ("DistributedDataParallel", "DataParallel")
    )


def unwrapped(module: Any) -> Any:
    """Takes off outer wrappers that have no part in saving and loading."""
    while (_is_data_parallel(module) or "_orig_mod" in module._modules) and not (
        module._state_dict_pre_hooks
        or module._state_dict_hooks
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
    ):
        (module,) = module.children()
    return module


def may_have_wrappers(keys: Iterable[str]) -> bool:
    """Far quicker than translating them."""
    text = "." + ".".join(keys)
    return any(f".{part}." in text for part in _SIGNS_OF_WRAPPERS)


def key_prefix(path: str) -> str:
    """How `load_state_dict` expects the keys of the submodule at `path` to begin."""
    return "".join(f"{part}." for part in path.split(".") if part and part not in _NOT_IN_KEYS)


def _children(module: Any) -> dict[str, Any]:
    """TorchScript keeps them in something that is not quite a dict."""
    children = module._modules
    return children if isinstance(children, dict) else dict(children.items())


def _members(module: Any) -> set[str]:
    return {*_children(module), *module._parameters, *module._buffers}


def _is_tuner(module: Any) -> bool:
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTuner")


def _is_tuner_layer(module: Any) -> bool:
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer") and (
        "base_layer" in module._modules
    )


def _holds_only_an_adapted_model(module: Any) -> bool:
    return _members(module) == {"model"} and any(
        "base_layer" in part._modules for part in module.modules()
    )


class Prefix(NamedTuple):
    text: str
    """Empty, or with a dot at its end."""
    module: Any = None
    is_adapter: bool = False
    """It lies beside a wrapped module, so the bare model does not have it."""


class Names:
    """Translates a module's paths and keys. PEFT's parts of them go unless `keeps_peft` is set."""

    def __init__(self, root: Any, keeps_peft: bool = False) -> None:
        self._keeps_peft = keeps_peft
        self._prefixes = {"": Prefix("", root)}
        self._wrapped: dict[int, str | None] = {}

    def of_key(self, key: str) -> str:
        path, _, last = key.rpartition(".")
        return self.prefix(path).text + last

    def prefix(self, path: str) -> Prefix:
        if (found := self._prefixes.get(path)) is None:
            found = self._prefixes[path] = self._resolve(path)
        return found

    def _resolve(self, path: str) -> Prefix:
        above, _, last = path.rpartition(".")
        text, module, is_adapter = self.prefix(above)
        if path in self._prefixes:  # Resolving the parent has settled this child too.
            return self._prefixes[path]
        # Some wrappers take themselves out of keys already.
        while module is not None and last not in _children(module):
            module = _children(module).get(self._wrapped_child(module) or "")
        if module is None:
            return Prefix(text if last in _ALWAYS_WRAPPED else f"{text}{last}.", None, is_adapter)
        child, wrapped = _children(module)[last], self._wrapped_child(module)
        if last == wrapped:
            return Prefix(text, child, is_adapter)
        if last == "base_layer" and not self._keeps_peft and _is_tuner_layer(child):
            # PEFT adapts several parameters of one module by nesting a layer for each. Their
            # adapters need `base_layer` to keep their names apart, but the module does not.
            inner, base = path, child
            while _is_tuner_layer(base):
                inner, base = f"{inner}.base_layer", base.base_layer
            self._prefixes.setdefault(inner, Prefix(text, base, is_adapter))
        if "modules_to_save" in _children(module) and not self._keeps_peft:
            # PEFT trains a copy of such a module, and computes with that.
            active = next(iter(getattr(module, "active_adapters", ())), None)
            copies = _children(module)["modules_to_save"]._modules
            if last == "original_module":
                return Prefix(f"{text}{SPARE}." if active in copies else text, child, is_adapter)
            if child is not None and active in child._modules:
                self._prefixes[f"{path}.{active}"] = Prefix(text, copies[active], is_adapter)
            return Prefix(f"{text}{last}.", child, True)
        is_beside = wrapped is not None or (last != "base_layer" and _is_tuner_layer(module))
        return Prefix(f"{text}{last}.", child, is_adapter or is_beside)

    def _wrapped_child(self, module: Any) -> str | None:
        if _MAYBE_WRAPPED.isdisjoint(_children(module)):
            return None
        if id(module) not in self._wrapped:
            self._wrapped[id(module)] = self._find_wrapped_child(module)
        return self._wrapped[id(module)]

    def _find_wrapped_child(self, module: Any) -> str | None:
        children = _children(module)
        if known := _ALWAYS_WRAPPED.intersection(children):
            return known.pop()
        if _is_data_parallel(module):
            return "module"
        if self._keeps_peft:
            return None
        # PEFT, and the engines that follow it, add `base_layer` and `base_model.model`.
        if (base := children.get("base_layer")) is not None:
            return "base_layer" if _members(module).isdisjoint(_members(base)) else None
        if (base := children.get("base_model")) is not None:
            if _is_tuner(base) or (len(children) == 1 and _holds_only_an_adapted_model(base)):
                self._wrapped[id(base)] = "model"
                return "base_model"
            return "base_model" if is_instance(module, "peft", "PeftModel") else None
        return "model" if _is_tuner(module) else None


def merged_adapters(module: Any) -> set[str]:
    """The names of PEFT's adapters that are merged into their base layers, each with a last dot."""
    if "peft" not in sys.modules:
        return set()
    names = Names(root := unwrapped(module))
    return {
        f"{names.of_key(f'{path}.{holder}.{adapter}'.lstrip('.'))}."
        for path, part in root.named_modules(remove_duplicate=False)
        for adapter in vars(part).get("merged_adapters", ())
        for holder in part.adapter_layer_names
        if adapter in getattr(part, holder, ())
    }


def prefix_among(name: str, prefixes: Any) -> str | None:
    """The longest."""
    end = len(name)
    while prefixes and end >= 0:
        end = name.rfind(".", 0, end)
        if name[: end + 1] in prefixes:
            return name[: end + 1]
    return None


def is_within(name: str, prefixes: set[str]) -> bool:
    return prefix_among(name, prefixes) is not None
