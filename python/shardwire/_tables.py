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
    """One shard of a table on this rank. `Tables.shards` returns these.

    The tensors are the shard's own memory. They are PyTorch tensors if `torch` has been imported,
    and otherwise what `empty` would return.

    Attributes:
        table: The table's name.
        offset: The shard's first row and first column in the table.
        weights: A tensor of the shard's rows by its columns.
        states: The tensor of each optimizer state, by name, row states included.

    Threads:
        Any thread may use the tensors, until the `drain` hook runs for their table.
    """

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
    """One rank's shards of some embedding tables, which can be resharded between training steps.

    Each rank makes one, exchanges `handle` with the others, and calls `connect`. Shardwire
    allocates the shards, as zeros, because it must be able to free them. `shards` lends them to you
    as tensors. When all ranks call `reshard`, either all take the new plan or none does. The page
    "Rules of the store and tables" covers the budget, steps and failures.

    The tables last until `close`, the end of a `with` block, or garbage collection.

    Args:
        tables: A dict from names to tables, the same on all ranks.
        plan: A dict from each table's name to its first sharding, the same on all ranks.
        rank: This rank's number, from 0.
        device: Where the shards live: `"cpu"`, `"cuda"`, `"cuda:N"` or such a `torch.device`.
        budget: The most bytes that old and new shards may take on the device at once, states
            included. To stay within it, a reshard moves old shards to host memory first. `None`
            means no limit.
        drain: A function that is called once the ranks agree on a new plan, before anything moves.
            It gets the names of the tables that change on any rank. It must stop all use of those
            tables, prefetching included, and drop every reference to their tensors.
        rebuild: A function that is called after each `drain`, with the same names, once the rank
            has the new plan or is back on the old one. It should call `shards` again, and give the
            tensors to the model and its optimizer. Neither hook runs if no table changes.

    Raises:
        PlanError: The plan does not cover the tables exactly, or its shards exceed the budget.
        ArgumentError: A table, the rank, the device or the budget is invalid.
        TypeError: `tables` or `plan` is not such a dict, or a hook is async.
        LimitError: There is not enough memory for the shards.

    Threads:
        Any thread may use it. `reshard` and `settle` block, and run the hooks on the calling
        thread. Only one of them can be under way, and a second call raises `ArgumentError`. Other
        threads may call `status` or `close` meanwhile.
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
            raise ArgumentError(
                f"the budget is {budget}; give a number of bytes above 0, or None for no limit"
            )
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
        """The bytes that identify this rank's tables. Send them to every rank, for `connect`."""
        return self._native.handle

    def connect(self, handles: Iterable[bytes]) -> None:
        """Tells this rank about all ranks. Call it once, before the first `reshard`.

        The set of ranks is then fixed. After losing a rank, make new tables and copy the surviving
        shards into them.

        Args:
            handles: Every rank's `handle`, this rank's included, in any order.

        Raises:
            ArgumentError: A rank is missing or listed twice, or the tables are already connected.
        """
        self._native.connect(list(handles))

    def shards(self, table: str | None = None) -> list[TableShard]:
        """Lends this rank's shards as tensors, without a copy.

        A shard's memory is freed only once you have dropped its tensors. After a shard has moved,
        you can still read its old tensors, but a write to them reaches no table. A PyTorch
        optimizer therefore raises `MismatchError` before it updates one. Any other write, such as
        that of TorchRec's fused optimizers, is found by a digest in the next `shards`, `reshard` or
        `close`. So each of those calls reads the old shards that you still refer to.

        Args:
            table: The name of one table. By default the shards of all tables are returned.

        Returns:
            The shards that this rank holds.

        Raises:
            MismatchError: A shard was written to after it had moved. This is raised once.
            ArgumentError: There is no such table, or the shards are moving, as they are from the
                end of `drain` until `rebuild`.
            InDoubtError: The last reshard is in doubt. Call `settle`.
        """
        if table is not None and table not in self._native.status()["plan"]:
            raise ArgumentError(f"there is no table {table!r}; status()['plan'] lists them")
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
        """Moves the tables and their optimizer state to a new plan. Every rank must call it.

        Each rank fetches only what it newly owns. After an error the rank still has its old shards,
        unless the error is an `InDoubtError` or comes from `rebuild`. After Ctrl-C, the call first
        gets back to one plan and runs `rebuild`.

        The report has these keys:

        - `changed_tables`: the names of the tables whose sharding changed.
        - `moved_bytes`: the bytes fetched from other ranks.
        - `moved`: more on those transfers, in the dict that `Handle.read_into` gives.
        - `copied_bytes`: the bytes copied from this rank's own old shards.
        - `kept_bytes`: the bytes of the shards that stayed untouched.
        - `offloaded_bytes`: the bytes moved to host memory to stay within the budget.
        - `peak_device_bytes`: the most bytes of shards that were on the device at once.

        Args:
            plan: A dict from tables' names to their new shardings, the same on all ranks. It may
                leave out the tables that stay as they are.
            timeout: Seconds to allow. The default is the `timeout` setting.
            step: A number that is the same on all ranks, such as the training step. Only calls with
                the same step are paired, so one call too many or too few costs one reshard. A step
                may be repeated, but cannot be below that of the last reshard that took effect.
                Calls without a step are paired by their count and their plan.

        Returns:
            The report, as a dict.

        Raises:
            PlanError: The ranks differ in their tables or plans, the plan is invalid or exceeds a
                budget, or another rank is waiting at a later step.
            MismatchError: A table's replicas differ, or a shard was written to after it had moved.
            LimitError: Memory has run out, or the budget needs a shard to be offloaded whose
                tensors you still refer to.
            ActorError: A hook raised an exception. On the hook's own rank, that is the error's
                `__cause__`. If it was `rebuild`, the message says which plan the rank has.
            InDoubtError: This rank voted for the plan, and another rank's vote is missing. Call
                `settle`.
            ArgumentError: The tables are not connected, or `step` is too low.
            PeerLostError: A rank has died or cannot be reached.
            DeadlineError: The timeout has expired.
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
        """Brings this rank back to one plan, after `reshard` has raised `InDoubtError`.

        It also brings back old shards that stayed in host memory after a failed reshard, because
        the device had no room for them.

        Args:
            keep: With `None`, it waits for the missing votes again, or follows another rank's
                choice. If the silent rank is gone for good, choose `"old"` or `"new"`. A choice
                counts only while the votes leave the outcome open. Ranks that cannot reach each
                other can choose differently, and the next reshard then refuses to run.
            timeout: Seconds to allow. The default is the `timeout` setting.

        Returns:
            Whether the last reshard took effect.

        Raises:
            InDoubtError: A vote is still missing, and no rank has chosen.
            PlanError: Another rank has made the opposite choice.
            ArgumentError: `keep` has another value.
        """
        if keep not in (None, "old", "new"):
            raise ArgumentError(f"keep is {keep!r}; use 'old', 'new', or None to await the votes")
        keeps_new = None if keep is None else keep == "new"
        return bool(self._run(lambda: self._native.settle(keeps_new, timeout)))

    def status(self) -> dict[str, Any]:
        """Describes this rank's tables, without waiting for other ranks.

        The keys are:

        - `phase`: `"settled"`, `"resharding"`, `"in_doubt"`, or `"offloaded"` if some old shards
          are still in host memory after a failed reshard. `settle` ends the last two.
        - `plan`: the plan in force, which in doubt is the old one. It maps each table's name to a
          list of named tuples `(rank, offset, shape)`.
        - `device_bytes`: the bytes of shards that are on the device.
        - `lost_ranks`: the ranks that are dead, closed or out of reach.
        - `lost_shards`: the parts that only lost ranks held, in the same form as `plan`. Load them
          from a checkpoint.

        Returns:
            A dict with those keys.
        """
        found = self._native.status()
        return found | {key: _placed(found[key]) for key in ("plan", "lost_shards")}

    def close(self) -> None:
        """Ends these tables, and fails a reshard that is under way.

        The other ranks then count this one as lost.

        Raises:
            MismatchError: A shard was written to after it had moved.
        """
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
