"""Brings a version from publishers into one worker's model."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ... import CancelledError, OfferedTensor, PublisherHandle, stream
from ..._errors import plan_error
from ..._globs import GlobSet
from ..._offered import list_everything
from .._checkpoint_tensors import CheckpointTensor, checkpoint_tensors
from ._coverage import check_sources_are_taken
from ._fetching import Fetched, InPlace, Streamed
from ._kept import KeptParameters
from ._load_plan import LoadPlan
from ._quantisation import Quantisation
from ._release import vllm_interface
from ._workers import together

with vllm_interface():
    from vllm.model_executor.model_loader.reload.direct import mark_loaded, reloads_directly
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
    from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload

T = TypeVar("T")

_COMPARED_ROWS = 8
_DEFAULT_WAIT = 300.0


def preserved_in_sleep(model_config: Any) -> Sequence[str]:
    return getattr(model_config, "sleep_preserve_parameter_names", None) or ()


@dataclass
class Delivery:
    """A version that is ready to be written. Until then the weights are as they were."""

    version: int
    timeout: float | None
    is_staged: bool
    fetched: Iterable[Fetched] = ()
    stream: Any = None

    def close(self) -> None:
        if self.stream is not None:
            self.stream.close()


class Update:
    """Every worker of an engine has one, and calls `load`, `delivering`, `plan` and `reload`
    together with the others."""

    def __init__(
        self,
        model: Any,
        model_config: Any,
        device: Any,
        sources: Sequence[PublisherHandle],
        ignore: Sequence[str] = (),
        keep: Sequence[str] = (),
    ) -> None:
        self._model, self._config, self._device = model, model_config, device
        self._sources, self._ignore = sources, GlobSet(ignore)
        self._keep = GlobSet([*keep, *preserved_in_sleep(model_config)])
        self._is_direct = reloads_directly(model)
        self._offered: list[OfferedTensor] | None = None
        self._tensors: dict[str, CheckpointTensor] = {}
        self._in_place: InPlace | None = None
        self.report: dict[str, int] = {}
        """The bytes of the last version that was written."""

    @property
    def is_planned(self) -> bool:
        return self._offered is not None

    def load(self, version: int | None = None, timeout: float | None = None) -> int:
        """Fills a model that vLLM has made, and has not yet processed."""
        self._is_direct = not any(one.is_meta for one in self._model.parameters())
        with contextlib.closing(self), self.delivering(version, timeout, intact=()) as delivery:
            together(lambda: self._write(delivery))
        return delivery.version

    @contextlib.contextmanager
    def delivering(
        self, version: int | None, timeout: float | None, intact: Sequence[str]
    ) -> Iterator[Delivery]:
        """Meets every error that can be met before the first byte is written, on all workers."""
        agreed, deliveries = self._agree(version, timeout), []
        try:
            together(lambda: deliveries.append(self._prepare(agreed, timeout, intact)))
            yield deliveries[0]
        finally:
            for one in deliveries:
                one.close()

    def _agree(self, version: int | None, timeout: float | None) -> int:
        """Waits for the version, or chooses the newest, and plans for the tensors that it has."""
        found = together(lambda: (self._wait_for(version, timeout), self.is_outdated(timeout)))
        if any(is_outdated for _, is_outdated in found):
            self.plan(timeout)
        return max(number for number, _ in found)

    def is_outdated(self, timeout: float | None) -> bool:
        return self._offered != list_everything(self._sources, timeout)

    def plan(self, timeout: float | None) -> None:
        self.close()
        self._offered, offered = None, []

        def plan_own() -> Any:
            offered.extend(list_everything(self._sources, timeout))
            kept = [one for one in offered if one.name not in self._ignore]
            config = self._config.hf_config
            stored = Quantisation(self._model, config, checkpoint_tensors(config, kept))
            self._tensors, self._quantising = stored.tensors, stored.options
            self._plan = LoadPlan(self._model, self._tensors, self._keep)
            stored.keep_together(self._plan)
            self.kept = KeptParameters(self._model, self._plan, self._keep, self._is_direct)
            return self._plan.boxes

        shapes_taken = together(plan_own)
        check_sources_are_taken(
            {name: one.shape for name, one in self._tensors.items()}, shapes_taken
        )
        in_place = self._plan.copies if self._is_direct else {}
        self._streamed = Streamed(
            self._plan, self._tensors, self._plan.boxes.keys() - in_place, self._quantising
        )
        self._offered = offered

    def connect(self) -> None:
        """Finds the parameters' memory, which only the thread that runs the model may do."""
        if self._in_place and self._in_place.has_moved():
            self.close()
        if self._is_direct and not self._in_place:
            self._in_place = InPlace(
                self._model, self._plan, self._tensors, self._sources, self._quantising
            )

    def _prepare(self, version: int, timeout: float | None, intact: Sequence[str]) -> Delivery:
        self.kept.check_have_values(intact)
        self.connect()
        self._check_ties(version, timeout)
        if self._in_place:
            self._in_place.subscriber.available(version - 1, timeout or _DEFAULT_WAIT).get()
        delivery = Delivery(version, timeout, is_staged=False)
        if self._streamed.names:
            delivery.stream = self._streamed.open(self._sources, version, self._device, timeout)
            delivery.fetched = self._streamed.boxes_from(delivery.stream)
        return delivery

    def stage(
        self, version: int, timeout: float | None, cancelled: threading.Event
    ) -> Delivery | None:
        """Fetches into a second copy, on any thread. It gives None if the plan is outdated."""

        def unless_cancelled(result: T) -> T:
            if cancelled.is_set():
                raise CancelledError("the stage was given up")
            return result

        in_place, streamed = self._in_place, self._streamed
        unless_cancelled(self._wait_for(version, timeout))
        if self.is_outdated(timeout):
            return None
        self._check_ties(version, timeout)
        delivery = Delivery(version, timeout, is_staged=True)
        with contextlib.closing(delivery):
            if streamed.names:
                delivery.stream = streamed.open(self._sources, version, self._device, timeout)
            if in_place:
                if any(hasattr(one, "fill_on_reload") for one in self._plan.forms.values()):
                    # A stage skips what the weights hold already, and vLLM is going to zero that.
                    in_place.subscriber.invalidate()
                in_place.subscriber.stage(version, timeout).get()
            if streamed.names:
                delivery.fetched = list(map(unless_cancelled, streamed.boxes_from(delivery.stream)))
        if self._device.type != "cpu":  # This thread has merged adapters on a stream of its own.
            torch.accelerator.current_stream(self._device).synchronize()
        return delivery

    def reload(self, delivery: Delivery, before_change: Callable[[], None] = lambda: None) -> None:
        """Writes a version within vLLM's own reload. After a failure the weights are a mixture.

        vLLM's layers may communicate while they are processed, so no worker begins that alone. A
        layerwise reload processes them as they load, and a direct one in its finish.
        """
        kept = self.kept.samples()

        def start() -> None:
            before_change()
            start_reload(self._model)

        def start_and_write() -> None:
            start()
            self._write(delivery)

        def finish() -> None:
            finish_reload(self._model, self._config, self._device)
            self.kept.check_equal(kept)

        try:
            if self._is_direct:
                together(start_and_write)
            else:
                together(start)
                together(lambda: self._write(delivery))
        except BaseException:
            if not self._is_direct:
                # A layer would count what it has buffered towards the next update, and end early.
                for layer in self._model.modules():
                    info = get_layerwise_info(layer)
                    info.loaded_weights, info.load_numel = [], 0
                finish_reload(self._model, self._config, self._device)
            raise
        together(finish)

    def close(self) -> None:
        """Ends the registrations of the model's memory, and frees the second copy."""
        if self._in_place:
            self._in_place.subscriber.close()
        self._in_place = None

    def _wait_for(self, version: int | None, timeout: float | None) -> int:
        with stream(self._sources, version, ignore="*", timeout=timeout) as nothing:
            return nothing.version

    def _check_ties(self, version: int, timeout: float | None) -> None:
        """vLLM skips the head of a model that it has tied, even if the trainer's is its own."""
        for alias, loaded in self._plan.aliases.items():
            if not torch.equal(*(self._sample(one, version, timeout) for one in (alias, loaded))):
                raise plan_error(
                    alias,
                    f"vLLM has tied it to '{loaded}', and the sources give them different values; "
                    "tie them in the trainer, or start the engine with tie_word_embeddings false",
                )

    def _sample(self, name: str, version: int, timeout: float | None) -> torch.Tensor:
        """The bytes of a few rows. A step of the optimizer changes every row of a head."""
        count, *rest = (tensor := self._tensors[name]).shape
        places = range(0, count, -(-count // _COMPARED_ROWS))
        boxes = [([place] + [0] * len(rest), [1, *rest]) for place in places]
        parts = [part for box in boxes for part in tensor.parts(*box)]
        with stream(self._sources, version, parts=parts, timeout=timeout) as fetched:
            values = (one for _, one in fetched)
            return torch.cat([tensor.assemble(*box, values) for box in boxes]).view(torch.uint8)

    def _write(self, delivery: Delivery) -> None:
        report = dict.fromkeys(["bytes_in_place", "bytes_through_loader"], 0)
        with contextlib.closing(delivery), torch.no_grad():
            if self._is_direct:
                report["bytes_in_place"] = self._write_in_place(delivery)
            if self._streamed.names:
                loaded = self._streamed.load(self._model, delivery.fetched, self._device)
                report["bytes_through_loader"] = loaded
        for name in (*self._plan.reported, *self.kept.names):
            mark_loaded(self._model, name)
        self.report = report

    def _write_in_place(self, delivery: Delivery) -> int:
        staged_with = self._in_place
        self.connect()
        assert self._in_place
        self._in_place.check_layouts()
        self._in_place.write_constants()
        subscriber = self._in_place.subscriber
        if delivery.is_staged and self._in_place is staged_with:
            subscriber.commit()
        else:
            subscriber.pull(delivery.version, delivery.timeout).get()
        return int(subscriber.last_pull["useful_bytes"])
