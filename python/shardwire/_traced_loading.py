"""A destination that an engine's own loader describes."""

import glob
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ._destinations import Destination, Landing, Layout, Offered
from ._errors import PlanError, plan_error
from ._globs import GlobSet
from ._placeholders import Placeholder
from ._tensors import why_not_plain
from ._tracing import Trace, storage_of, unfilled
from ._unchanged import StorageWatch
from ._weights import EXTRA_STATE, live
from ._wrappers import SPARE, is_module

_SAMPLES = 64
# A prime, so that the samples follow no row, column or block.
_SAMPLE_STEP = 2_654_435_761
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Sample:
    """Some elements of a parameter, which tell a repack from a wipe at little cost."""

    def __init__(self, tensor: torch.Tensor) -> None:
        count = tensor.numel()
        places = torch.arange(min(count, _SAMPLES), device=tensor.device)
        self._places = places * _SAMPLE_STEP % count
        self._bits = tensor.detach().view(_BITS[tensor.element_size()])
        self._values = self._bits.take(self._places)
        self._first_version = None if tensor.is_inference() else self._bits._version

    def renew(self) -> None:
        self._values, self._first_version = self._bits.take(self._places), None

    def is_repacked(self) -> bool:
        now = self._bits.take(self._places)
        if torch.equal(now, self._values):
            # Before the first pull its values may all be alike, and only the counter can tell.
            return self._first_version is not None and self._first_version != self._bits._version
        return bool(len(now[now != self._values].unique()) > 1)


class TracedDestination(Destination):
    def __init__(
        self,
        weights: Any,
        loader: Callable[[Iterable[tuple[str, Any]]], object],
        list_offered: Callable[[], Offered],
        ignore: Sequence[str],
        keep: Sequence[str],
    ) -> None:
        needed = dict(live(weights))
        for name, tensor in needed.items():
            if not isinstance(tensor, torch.Tensor) or why_not_plain(tensor):
                raise TypeError(
                    f"tensor '{name}': a loader is traced only into plain PyTorch tensors"
                )
        targets = list(needed.values())
        buffers = {}
        if is_module(weights):
            buffers = dict(weights.named_buffers())
            targets += buffers.values()
            needed = {
                name: one for name, one in needed.items() if isinstance(one, torch.nn.Parameter)
            }
        ignored, kept = GlobSet(ignore), GlobSet(keep)
        before = StorageWatch(lambda: live(weights), "Subscriber")
        sources = [
            (name, Placeholder.of_source(name, getattr(torch, dtype), shape))
            for name, dtype, shape in list_offered()
            if SPARE not in name and not (name.endswith(EXTRA_STATE) and name in ignored)
        ]
        self._loader = loader
        self._is_inference = torch.is_inference_mode_enabled() or any(
            one.is_inference() for one in targets
        )
        self._trace = trace = Trace(sources, set(map(storage_of, targets)) - {0})
        trace.run(loader)
        for name in unfilled(needed, trace):
            if name not in kept:
                raise plan_error(
                    name,
                    "the loader leaves some of it unfilled; check the names, or list it in keep",
                )
        if complaint := before.complaint():
            raise complaint
        loaded = [name for name, one in buffers.items() if trace.loaded.get(storage_of(one))]
        super().__init__(
            lambda: {**live(weights), **{name: weights.get_buffer(name) for name in loaded}}
        )
        self.changes = [glob.escape(name) for name in sorted(trace.overwritten)]
        self._written = [
            name for name, one in self._watch.last_read.items() if trace.loaded.get(storage_of(one))
        ]
        self._samples = {
            name: _Sample(needed[name])
            for name in self._written
            if name in needed and needed[name].numel() and needed[name].element_size() in _BITS
        }
        self._are_samples_current = True
        self._repacked: str | None = None

    def prepare(self, layout: Layout) -> Landing:
        return Landing(self._list(self._trace.shards), {})

    def complaint(self) -> PlanError | None:
        if self._repacked is None:
            return super().complaint()
        return plan_error(
            self._repacked,
            "it has been repacked or rewritten in place, which a pull would undo; do that in a "
            "hook, or call invalidate before each such change",
        )

    def complaint_at_rest(self) -> PlanError | None:
        samples = self._samples.items() if self._are_samples_current else ()
        self._repacked = next((name for name, one in samples if one.is_repacked()), None)
        return self.complaint() if self._repacked else None

    def _written_values(self) -> Iterable[Any]:
        now = self._watch.last_read
        return (now[name] for name in self._written if name in now)

    def load(self, staged: Mapping[str, Any]) -> bool:
        first, again = self._trace, self._trace.again()
        with torch.inference_mode(self._is_inference):
            again.run(self._loader)
        if again.copies != first.copies or again.overwritten - first.overwritten:
            differing = {
                key[0]
                for key in again.copies.keys() | first.copies.keys()
                if again.copies.get(key) != first.copies.get(key)
            }
            raise plan_error(
                min(differing or again.overwritten - first.overwritten),
                "the loader no longer loads it as it did when it was traced; make a new Subscriber",
            )
        return True

    def remember(self) -> None:
        super().remember()
        for one in self._samples.values():
            one.renew()
        self._are_samples_current = True

    def forget(self) -> None:
        self._are_samples_current, self._repacked = False, None
