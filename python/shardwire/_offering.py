"""What a publisher offers of its weights."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from . import _core, _streams
from ._errors import ArgumentError, PlanError
from ._lora_notes import BY_EXPERT, MARK, LoraNotes
from ._storage import Storages
from ._tensors import is_torch
from ._unchanged import Proof, StorageWatch
from ._weights import (
    EXTRA_STATE,
    Listing,
    LocalShard,
    Weights,
    as_mapping,
    is_dtensor,
    is_extra_state,
    is_object,
    is_sparse_or_quantized,
    is_wrapper_subclass,
    lacks_memory,
    local_tensor,
    parts_of,
    state_of,
)
from ._wrappers import SPARE, is_module, is_within, merged_adapters, unwrapped

ALWAYS_REPLICATED = [EXTRA_STATE, f"*.{EXTRA_STATE}", f"*.{SPARE}", f"*{MARK}*", f"*{BY_EXPERT}"]
"""These cannot be sharded, so all ranks that offer one must agree on it."""

_SAVING_HOOKS = "_state_dict_pre_hooks", "_state_dict_hooks"
_SAVING_METHODS = "state_dict", "_save_to_state_dict", "get_extra_state"
# Their hooks only reshard, or take their wrappers out of the keys.
_PLAIN_HOOKS = {
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
}


def _only_saves_its_tensors(part: Any) -> bool:
    usual, own = sys.modules["torch"].nn.Module, vars(part)
    hooks = [hook for name in _SAVING_HOOKS for hook in own[name].values()]
    return (
        "merged_adapters" not in own
        and own.keys().isdisjoint(_SAVING_METHODS)
        and all(getattr(type(part), name) is getattr(usual, name) for name in _SAVING_METHODS)
        and all(getattr(one, "__module__", None) in _PLAIN_HOOKS for one in hooks)
    )


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list | tuple) and not (
        value and all(isinstance(one, LocalShard) or is_dtensor(one) for one in value)
    )


def _is_only_picklable(name: str, value: Any) -> bool:
    """For a value that the core has refused. Extra state may have a dtype that it lacks."""
    if not is_torch(value) or is_sparse_or_quantized(value):
        return True
    return is_extra_state(name) and not lacks_memory(value)


class Offer:
    """The weights of one version. A module's may be anything that a state dict can hold."""

    def __init__(
        self,
        weights: Mapping[str, Any],
        is_of_module: bool,
        counts_writes: bool,
        last_pickles: Mapping[str, bytearray],
        notes: Mapping[str, bytearray],
    ) -> None:
        self.listing = Listing({}, are_written=False)
        self.has_copies = False
        """Some of it does not follow changes to the weights."""
        self.pickles: dict[str, bytearray] = {}
        self.checked: _core.CheckedWeights | None = None
        """Set by the first publish."""
        self._last_pickles = last_pickles
        self._is_of_module = is_of_module
        self._counts_writes = counts_writes and "torch" in sys.modules
        self._counted: list[tuple[int, Any, Any]] = []
        plain = getattr(sys.modules.get("torch"), "Tensor", None)
        for name, value in weights.items():
            if type(value) is plain:
                self._add(name, value, value)
            elif not is_torch(value) and (
                is_object(name, value) or (is_of_module and _is_list_of_objects(value))
            ):
                self._add_object(name, value)
            else:
                for part in parts_of(value):
                    self._add(name, part, local_tensor(part))
        for name, data in notes.items():
            self._add_bytes(name, data)
        self.counters = None
        if self._counted:
            from ._write_counters import WriteCounters

            self.counters = WriteCounters(self.listing.native, self._counted)
            self._counted.clear()

    def let_go_of_memory(self) -> None:
        """From now on only the owner that comes with each version keeps it alive."""
        self.listing.native.disown()
        self.listing.tensors.clear()
        if self.counters:
            self.counters.let_go_of_memory()

    def _add(self, name: str, part: Any, tensor: Any) -> None:
        try:
            self._add_memory(name, part, tensor)
        except (TypeError, ArgumentError):
            is_whole = tensor is part
            if is_wrapper_subclass(tensor):
                if not self._add_wrapper(name, part, tensor):
                    raise
            elif self._is_of_module and is_whole and _is_only_picklable(name, tensor):
                self._add_object(name, part)
            else:
                raise
        else:
            # The core lists no tensor without elements, and loading code may need its form.
            is_empty = tensor is part and is_torch(tensor) and not tensor.numel()
            if is_empty and (self._is_of_module or is_extra_state(name)):
                self._add_object(f"{name}.{SPARE}", tensor.detach())

    def _add_memory(self, name: str, part: Any, tensor: Any) -> None:
        index = self.listing.add(name, part, tensor)
        if self._counts_writes and index is not None and is_torch(tensor):
            # An operation in place raises the counter of the outermost tensor alone.
            self._counted.append((index, part.tensor if type(part) is LocalShard else part, tensor))

    def _add_wrapper(self, name: str, part: Any, wrapper: Any) -> bool:
        from ._state_values import inner_tensor, plain_copy

        # Read again at each version, since the wrapper may be given another inner tensor.
        self.has_copies = True
        if (inner := inner_tensor(wrapper)) is not None:
            self._add_memory(name, part, inner)
            return True
        if (values := plain_copy(wrapper)) is None:
            if wrapper is part:
                self._add_object(name, wrapper)
            return wrapper is part
        self.listing.add(name, part, values)
        if wrapper is part:
            # A generator with the same class loads the very codes and scales.
            with contextlib.suppress(TypeError):
                self._add_object(f"{name}.{SPARE}", wrapper)
        return True

    def _add_object(self, name: str, value: Any) -> None:
        from ._state_values import encode

        try:
            data = encode(value)
        except Exception as failure:
            raise TypeError(
                f"tensor '{name}': it cannot be pickled ({failure}); leave it out of the state dict"
            ) from failure
        self._add_bytes(name, data)

    def _add_bytes(self, name: str, data: bytearray) -> None:
        # New memory would make a zero-copy publisher register everything again.
        if self._last_pickles.get(name) == data:
            data = self._last_pickles[name]
        self.pickles[name], self.has_copies = data, True
        self.listing.add(name, data, data)


class WeightSource:
    """Gives a publisher's weights as they are now."""

    def __init__(self, weights: Weights) -> None:
        if isinstance(weights, Iterator):
            is_safe = _streams.only_lists(weights)
            weights = as_mapping(weights) if is_safe else _streams.captured(weights)
        self._weights = weights
        self._pickles: dict[str, bytearray] = {}
        self._captured: tuple[Offer, StorageWatch] | None = None
        self._captured_storages: tuple[int, Storages] | None = None
        self._kept: tuple[Offer, Proof] | None = None

    @property
    def is_read_again(self) -> bool:
        return self._captured is None

    def first(self) -> tuple[Offer, Storages]:
        (offer, storages), weights = self.read(), self._weights
        # Other mappings may compute their values.
        if isinstance(weights, dict) and not offer.has_copies:
            self._captured = offer, StorageWatch(lambda: weights, "Publisher", weights)
        return offer, storages

    def complaint(self) -> PlanError | None:
        return self._captured[1].complaint() if self._captured else None

    def read(self) -> tuple[Offer, Storages]:
        """The offer's memory lives for as long as the storages are held."""
        if self._captured:
            offer, watch = self._captured
            if not self._captured_storages or self._captured_storages[0] != watch.reads:
                self._captured_storages = watch.reads, Storages.of(offer.listing.tensors)
            return offer, self._captured_storages[1]
        if self._kept:
            offer, proof = self._kept
            is_current = not offer.counters or offer.counters.is_current()
            if is_current and (storages := proof.storages()):
                return offer, storages
        self._kept = None
        offer = self._read_in_full()
        storages = Storages.of(offer.listing.tensors)
        if is_module(self._weights) and not offer.has_copies:
            self._keep(offer)
        return offer, storages

    def _keep(self, offer: Offer) -> None:
        """For later versions, if the state dict is just the module's own tensors."""
        if not all(map(_only_saves_its_tensors, unwrapped(self._weights).modules())):
            return
        if proof := Proof.of(self._weights, _SAVING_HOOKS, _SAVING_METHODS):
            # A trainer that offloads its model between two versions wants that memory freed.
            offer.let_go_of_memory()
            self._kept = offer, proof

    def _read_in_full(self) -> Offer:
        is_of_module, counts_writes = is_module(self._weights), True
        notes: Mapping[str, bytearray] = {}
        if is_of_module:
            weights: Mapping[str, Any] = state_of(self._weights)
            # They are part of the base weights now, and a generator would apply them again.
            if merged := merged_adapters(self._weights):
                weights = {
                    name: one for name, one in weights.items() if not is_within(f"{name}.", merged)
                }
            if "peft" in sys.modules:
                lora = LoraNotes(self._weights, weights)
                weights, notes = {**weights, **lora.views}, lora.notes
        else:
            given = self._weights() if callable(self._weights) else self._weights
            if isinstance(given, Iterator) and not _streams.only_lists(given):
                weights, counts_writes = _streams.copied(given), False
            else:
                weights = as_mapping(lambda: given)
        offer = Offer(weights, is_of_module, counts_writes, self._pickles, notes)
        self._pickles = offer.pickles
        return offer
