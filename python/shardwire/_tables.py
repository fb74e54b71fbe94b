"""Resharding embedding tables in place."""

import gc
import inspect
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from . import _core, _runtime
from ._errors import ArgumentError, Error
from ._futures import Future
from ._gpus import current_gpu
from ._old_shards import LentShards
from ._shardings import Placed, Sharding, Table
from ._tensors import current_stream, to_usual

Hook = Callable[[list[str]], object]


@dataclass(frozen=True, eq=False)
class TableShard:
    """One box of a table. The tensors are PyTorch's if that has been imported, or else NumPy's."""

    table: str
    offset: tuple[int, int]
    weights: Any
    states: dict[str, Any]


def _plain(values: Mapping[str, Any], kind: type[Table] | type[Sharding]) -> dict[str, Any]:
    if not isinstance(values, Mapping) or not all(
        isinstance(name, str) and isinstance(one, kind) for name, one in values.items()
    ):
        raise TypeError(f"pass a dict from each table's name to a sw.{kind.__name__}")
    return {name: one._to_plain() for name, one in values.items()}


def _gpu_of(device: Any) -> int | None:
    if not (named := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))):
        raise ArgumentError(f"the device is {device!r}; use 'cpu', 'cuda' or one such as 'cuda:1'")
    if named[0] == "cuda":
        return current_gpu()
    return None if named[0] == "cpu" else int(named[1])


def _placed(by_table: Mapping[str, list[dict[str, Any]]]) -> dict[str, list[Placed]]:
    return {
        table: [Placed(one["rank"], tuple(one["offset"]), tuple(one["shape"])) for one in shards]
        for table, shards in by_table.items()
    }


class Tables:
    """One rank's shards of some embedding tables, which begin as zeros.

    `budget` is the most bytes of shards that may ever be on the device. `drain` runs before
    anything moves, and must stop using the tables that it is given and drop their tensors.
    `rebuild` runs after each `drain`. Both run on the thread that calls `reshard` or `settle`.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        plan: Mapping[str, Sharding],
        *,
        rank: int,
        device: Any = "cpu",
        budget: int | None = None,
        drain: Hook | None = None,
        rebuild: Hook | None = None,
    ) -> None:
        if budget is not None and not budget >= 1:
            raise ArgumentError(f"the budget is {budget}; give some bytes, or None for no limit")
        if any(map(inspect.iscoroutinefunction, [drain, rebuild])):
            raise TypeError("a hook is async, and nothing would await it; pass a plain function")
        self._gpu = _gpu_of(device)
        self._has_budget = budget is not None
        self._hooks = {"drain": drain, "rebuild": rebuild}
        self._rank = rank
        self._lent = LentShards()
        self._box = _core.Mailbox.open()
        self._turn = threading.Lock()
        described = _plain(tables, Table), _plain(plan, Sharding)
        self._native = _core.Tables.make(
            _runtime.current().native, *described, rank, self._gpu, int(budget or 0), self._box
        )

    @property
    def handle(self) -> bytes:
        return self._native.handle

    def connect(self, handles: Iterable[bytes]) -> None:
        """Takes every rank's `handle`, its own included, in any order."""
        self._native.connect(list(handles))

    def shards(self, table: str | None = None) -> list[TableShard]:
        """With no copy. A shard's memory is freed only once its tensors have gone.

        A write to a shard that has moved is lost, so the next call of this, `reshard` or `close` is
        then a `MismatchError`. A PyTorch optimizer raises that before it writes.
        """
        if table is not None and table not in self._native.status()["plan"]:
            raise ArgumentError(f"there is no table {table!r}; `status` lists them")
        shards = [
            TableShard(
                name,
                (offset[0], offset[1]),
                to_usual(weights),
                {state: to_usual(one) for state, one in states.items()},
            )
            for name, offset, weights, states in self._native.shards()
            if table in (None, name)
        ]
        for one in shards:
            place = Placed(self._rank, one.offset, tuple(one.weights.shape))
            self._lent.add(one.table, place, [one.weights, *one.states.values()])
        return shards

    def reshard(
        self, plan: Mapping[str, Sharding], timeout: float | None = None, *, step: int | None = None
    ) -> dict[str, Any]:
        """Every rank calls it with the same plan, which may leave out the tables that stay.

        It returns a report. After an error the rank has its old shards, unless that is an
        `InDoubtError` or comes from `rebuild`. Only calls with the same `step`, such as the
        training step, are paired.
        """
        if step is not None and not 0 <= (step := operator.index(step)) < 2**63:
            raise ArgumentError(f"the step is {step}; give a whole number from 0 up")
        stream = current_stream([self._gpu]) if "torch" in sys.modules else 0
        refusals: list[Exception] = []

        def start() -> _core.Future:
            try:
                return self._native.reshard(_plain(plan, Sharding), timeout, stream, step)
            except Exception as refusal:  # The other ranks must hear of it.
                refusals.append(refusal)
                return self._native.refuse(str(refusal), timeout, step)

        try:
            report: dict[str, Any] = self._run(start)
        except Error:
            if refusals:
                raise refusals[0] from None
            raise
        report["moved_bytes"] = report["moved"]["useful_bytes"]
        return report

    def settle(
        self, keep: Literal["old", "new"] | None = None, timeout: float | None = None
    ) -> bool:
        """Ends a doubt, and says whether the last reshard took effect.

        `keep` counts only while the votes leave the outcome open. A choice that conflicts with
        another rank's is a `PlanError`, and with no choice this rank follows another's.
        """
        if keep not in (None, "old", "new"):
            raise ArgumentError(f"keep is {keep!r}; use 'old', 'new', or None to await the votes")
        keeps_new = None if keep is None else keep == "new"
        return bool(self._run(lambda: self._native.settle(keeps_new, timeout)))

    def status(self) -> dict[str, Any]:
        """`phase`, `plan`, `device_bytes`, `lost_ranks` and `lost_shards`."""
        found = self._native.status()
        return found | {key: _placed(found[key]) for key in ("plan", "lost_shards")}

    def close(self) -> None:
        """To the other ranks, this one is then lost."""
        self._box.close()
        Future[None](self._native.close()).get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, start: Callable[[], _core.Future]) -> Any:
        if not self._turn.acquire(blocking=False):
            raise ArgumentError("a reshard is under way on this rank; wait for it")
        raised: list[BaseException] = []
        try:
            pending = start()
            pending.tell_when_done(self._box, 0)
            while not pending.wait(0.05 if self._box.is_closed else 0):
                try:
                    if not self._box.is_closed:
                        for request in self._box.take():
                            self._answer(request, raised)
                except BaseException as interruption:
                    # It still has to get back to one plan, and run the hook for that.
                    raised.append(interruption)
                    pending.cancel(None)
        finally:
            self._turn.release()
        if interruptions := [one for one in raised if not isinstance(one, Exception)]:
            raise interruptions[0]
        try:
            return pending.result()
        except Error as failure:
            raise failure from (raised[0] if raised else None)

    def _answer(self, request: _core.Request, raised: list[BaseException]) -> None:
        asked = request.open()[0]
        if not isinstance(asked, list):
            return
        name, changing = asked
        try:
            if name == "rebuild":
                self._lent.retire_all_but(self.status()["plan"])
            if hook := self._hooks[name]:
                hook(changing)
            if name == "drain" and self._has_budget:
                gc.collect()  # Modules and optimizers hold their tensors in cycles.
            request.answer(None)
        except BaseException as failure:
            _runtime.report_exception(request, failure)
            raised.append(failure)
