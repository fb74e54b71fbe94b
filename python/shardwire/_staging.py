"""Tensors that take the sources' bytes, for weights that PyTorch then has to load."""

import contextlib
import glob
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ._destinations import Destination, Landing, Layout, Offered, needs_staging
from ._errors import plan_error
from ._overflow import check_cast
from ._state_values import decode, fingerprint, is_encoded, plain_like
from ._weights import is_wrapper_subclass, local_tensor, map_local, parts_of
from ._wrappers import SPARE

PLAIN = torch.Tensor, torch.nn.Parameter
_CASTABLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
_SPARE_END = f".{SPARE}"


def is_whole(value: Any) -> bool:
    return local_tensor(parts_of(value)[0]) is value


def source_of(name: str, own: Any, offered: Mapping[str, Any]) -> str:
    """A wrapper subclass gets the trainer's own object, if that is offered too."""
    spare = name + _SPARE_END
    return spare if spare in offered and is_wrapper_subclass(own) and is_whole(own) else name


def target_of(source: str) -> str:
    return source.removesuffix(_SPARE_END)


def unread_beside(staged: Iterable[str]) -> list[str]:
    """Globs of the plain tensors that pickles are read in place of."""
    return [glob.escape(target_of(name)) for name in staged if name.endswith(_SPARE_END)]


class Staged:
    """It has its source's shape and dtype, and is sharded as the generator's `own` value is."""

    def __init__(self, own: Any, dtype: str, shape: list[int], device: Any) -> None:
        self._dtype = wide = getattr(torch, dtype)
        if own is None:
            self.value = torch.empty(shape, dtype=wide, device=device)
            return
        local = local_tensor(parts_of(own)[0])
        if wide in _CASTABLE and local.dtype in _CASTABLE:
            # The core must see how wide the weight is, to keep a narrowed snapshot from it.
            wide = max(wide, local.dtype, key=lambda one: one.itemsize)
        if is_whole(own):
            self.value = torch.empty(shape, dtype=wide, device=local.device)
        else:
            self.value = map_local(own, lambda one: plain_like(one, wide))

    def take(self) -> Any:
        """A copy, since loading code may keep or change what it is given."""
        value = self.value
        if is_encoded(value):
            return decode(value)
        if type(value) is torch.Tensor and value.dtype != self._dtype:
            narrow = value.to(self._dtype)
            if torch.equal(narrow.to(value.dtype), value):
                return narrow
        return map_local(value, torch.clone)


@contextlib.contextmanager
def writing_to(values: Iterable[Any]) -> Iterator[None]:
    """Inference tensors can be changed only in inference mode, which each thread enters anew."""
    tensors = (local_tensor(part) for value in values for part in parts_of(value))
    is_inference = any(
        isinstance(one, torch.Tensor) and not is_lazy(one) and one.is_inference() for one in tensors
    )
    with torch.inference_mode(is_inference), torch.no_grad():
        yield


class StagingDestination(Destination):
    """The core can compare only the staging tensors, so this remembers what was made of them."""

    def __init__(self, read: Callable[[], Mapping[str, Any]], origin: Any = None) -> None:
        super().__init__(read, origin)
        self._fingerprints: dict[str, bytes] = {}

    def _loaded_values(self) -> Mapping[str, Any]:
        return {}

    def remember(self) -> None:
        super().remember()
        self._fingerprints = {name: fingerprint(one) for name, one in self._loaded_values().items()}

    def changed_names(self) -> list[str]:
        now = self._loaded_values() if self._fingerprints else {}
        return [
            name
            for name, before in self._fingerprints.items()
            if name not in now or fingerprint(now[name]) != before
        ]


class WrapperDestination(StagingDestination):
    """A dict or function, some of whose tensors only their own `copy_` can fill."""

    depends_on_sources = True

    def __init__(self, read: Callable[[], Mapping[str, Any]]) -> None:
        self._read = read
        wrapped = self._wrapped = {name for name, one in read().items() if needs_staging(one)}
        super().__init__(lambda: {name: one for name, one in read().items() if name not in wrapped})

    def _wrappers(self) -> dict[str, Any]:
        now = self._read()
        if gone := self._wrapped.difference(now):
            raise plan_error(
                min(gone),
                "it has been removed from the weights since the Subscriber was made; make a new "
                "Subscriber",
            )
        return {name: now[name] for name in sorted(self._wrapped)}

    def _loaded_values(self) -> Mapping[str, Any]:
        return self._wrappers()

    def layout(self, offered: Offered) -> Layout:
        forms = {name: (dtype, shape) for name, dtype, shape in offered}
        sources = [source_of(name, own, forms) for name, own in self._wrappers().items()]
        if lacking := [name for name in sources if name not in forms]:
            raise plan_error(lacking[0], "no source offers it; check the names")
        return {name: forms[name] for name in sources}

    def prepare(self, layout: Layout) -> Landing:
        own = self._wrappers()
        staged = {name: Staged(own.get(name), *form, "cpu") for name, form in layout.items()}
        values = {name: one.value for name, one in staged.items()}
        return Landing(
            self._list({**self._watch.last_read, **values}), staged, unread_beside(staged)
        )

    def load(self, staged: Mapping[str, Any]) -> bool:
        own = self._wrappers()
        with writing_to(own.values()):
            for source, one in staged.items():
                name = target_of(source)
                for to, given in zip(parts_of(own[name]), parts_of(one.take()), strict=True):
                    if to.shape != given.shape:
                        raise plan_error(
                            name,
                            f"it has shape {list(to.shape)}, and its source {list(given.shape)}; "
                            "make them agree",
                        )
                    check_cast(name, local_tensor(given), local_tensor(to))
                    local_tensor(to).copy_(local_tensor(given))
        return True
