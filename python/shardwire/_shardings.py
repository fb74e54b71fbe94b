"""Embedding tables, and how a plan spreads each."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ._errors import plan_error
from ._tensors import dtype_name

States = Sequence[str] | Mapping[str, Any]


def _typed(states: States) -> dict[str, str]:
    if isinstance(states, str):
        raise TypeError(f"the states are {states!r}; pass a list of names")
    types = states if isinstance(states, Mapping) else dict.fromkeys(states, "float32")
    return {name: dtype_name(dtype) for name, dtype in types.items()}


@dataclass(frozen=True)
class Table:
    """Describes an embedding table and its optimizer state, for `Tables`.

    Args:
        rows: The number of embeddings.
        columns: The size of each embedding.
        dtype: The dtype of the weights: a PyTorch dtype, a NumPy dtype, or a name.
        states: The optimizer states that have one number for each weight, as Adam's do. Give a list
            of names for float32 states, or a dict from names to dtypes.
        row_states: The states that have one number for each row of a shard, as row-wise Adagrad's
            does, in the same form. Splitting a shard by columns copies such a state to each part.
            Merging shards takes the mean, weighted by their columns.

    Threads:
        Its fields are immutable, so any thread may use it.
    """

    rows: int
    columns: int
    dtype: Any = "float32"
    states: States = ()
    row_states: States = ()

    def _to_plain(self) -> dict[str, Any]:
        return {
            "rows": operator.index(self.rows),
            "columns": operator.index(self.columns),
            "dtype": dtype_name(self.dtype),
            "states": _typed(self.states),
            "row_states": _typed(self.row_states),
        }


class Placed(NamedTuple):
    """A rank has the box of that shape whose first row and column are `offset`."""

    rank: int
    offset: Sequence[int]
    shape: Sequence[int]


def _integers(values: Iterable[int]) -> list[int]:
    return [operator.index(one) for one in values]


@dataclass(frozen=True)
class Sharding:
    """Says which rank holds which part of one table. Make one with a class method.

    A plan is a dict from tables' names to shardings. A rank may be listed several times, and then
    holds several shards. Where no sizes are given, a table is cut as `torch.chunk` cuts it.

    A sharding is checked when `Tables` or `Tables.reshard` takes it. They raise `PlanError` if it
    does not cover its table exactly.

    Threads:
        It is immutable, so any thread may use it.
    """

    _plain: dict[str, Any]

    @classmethod
    def table_wise(cls, rank: int) -> Self:
        """Puts the whole table on one rank.

        Args:
            rank: The rank that holds it.

        Returns:
            The sharding.
        """
        return cls({"table_wise": operator.index(rank)})

    @classmethod
    def row_wise(cls, ranks: Iterable[int], sizes: Iterable[int] = ()) -> Self:
        """Cuts the table into ranges of rows.

        Args:
            ranks: The rank that holds each range, in order.
            sizes: The number of rows in each range.

        Returns:
            The sharding.
        """
        return cls({"row_wise": _integers(ranks), "row_sizes": _integers(sizes)})

    @classmethod
    def column_wise(cls, ranks: Iterable[int], sizes: Iterable[int] = ()) -> Self:
        """Cuts the table into ranges of columns.

        Args:
            ranks: The rank that holds each range, in order.
            sizes: The number of columns in each range.

        Returns:
            The sharding.
        """
        return cls({"column_wise": _integers(ranks), "column_sizes": _integers(sizes)})

    @classmethod
    def grid(
        cls,
        ranks: Iterable[Iterable[int]],
        row_sizes: Iterable[int] = (),
        column_sizes: Iterable[int] = (),
    ) -> Self:
        """Cuts the table by both rows and columns.

        Args:
            ranks: A list of equally long lists. `ranks[i][j]` holds the i-th range of rows in the
                j-th range of columns.
            row_sizes: The number of rows in each range of rows.
            column_sizes: The number of columns in each range of columns.

        Returns:
            The sharding.
        """
        sizes = {"row_sizes": _integers(row_sizes), "column_sizes": _integers(column_sizes)}
        return cls({"grid": [_integers(row) for row in ranks], **sizes})

    @classmethod
    def replicated(cls, ranks: Iterable[int]) -> Self:
        """Gives each of some ranks a copy of the whole table.

        You must keep the copies equal. If their weights or states differ when the table is
        resharded, `Tables.reshard` raises `MismatchError`.

        Args:
            ranks: The ranks that hold a copy.

        Returns:
            The sharding.
        """
        return cls({"replicated": _integers(ranks)})

    @classmethod
    def of_shards(cls, shards: Iterable[tuple[int, Sequence[int], Sequence[int]]]) -> Self:
        """Places each shard explicitly.

        Args:
            shards: A `(rank, offset, shape)` for each shard, such as `(0, (600, 0), (400, 64))`.
                They must cover the table. Two shards must not overlap, unless they are equal, which
                makes them replicas.

        Returns:
            The sharding.
        """
        listed = [
            {"rank": operator.index(rank), "offset": _integers(offset), "shape": _integers(shape)}
            for rank, offset, shape in shards
        ]
        return cls({"shards": listed})

    def _to_plain(self) -> dict[str, Any]:
        return self._plain

    def __repr__(self) -> str:
        return f"Sharding({', '.join(f'{k}={v}' for k, v in self._plain.items() if v != [])})"


def _from_torchrec(table: str, sharding: Any) -> Sharding:
    if sharding.sharding_type == "data_parallel":
        if not sharding.ranks:
            raise plan_error(table, "its data-parallel sharding has no ranks; set them")
        return Sharding.replicated(sharding.ranks)
    shards = getattr(sharding.sharding_spec, "shards", None)
    if not shards:
        raise plan_error(table, "its sharding has no shards; pass a plan that TorchRec has made")
    # On the CPU, a placement does not always name the shard's rank, and `ranks` does.
    ranks = sharding.ranks or ()
    if len(ranks) != len(shards):
        ranks = [one.placement.rank() for one in shards]
    return Sharding.of_shards(
        (rank, one.shard_offsets, one.shard_sizes) for rank, one in zip(ranks, shards, strict=True)
    )


def plan_from_torchrec(plan: Any) -> dict[str, Sharding]:
    """Converts a TorchRec sharding plan into a plan for `Tables`.

    Only the plan is converted. A `DistributedModelParallel` has memory of its own, which
    `Tables.reshard` does not move.

    Args:
        plan: A TorchRec `ShardingPlan`, or the plan of one module in it.

    Returns:
        A dict from each table's name to its sharding.

    Raises:
        PlanError: Two modules have a table of the same name, or a table's sharding lists no shards
            or ranks.
        TypeError: `plan` is not a plan of embedding tables.

    Threads:
        Any thread may call it. It contacts no other process.
    """
    converted: dict[str, Sharding] = {}
    for module in plan.plan.values() if hasattr(plan, "get_plan_for_module") else [plan]:
        if not isinstance(module, Mapping):
            raise TypeError(
                f"a {type(module).__name__} is not a plan of embedding tables; pass a "
                "ShardingPlan, or one module's plan"
            )
        for table, sharding in module.items():
            if table in converted:
                raise plan_error(
                    table, "two modules have this table; convert each module's plan separately"
                )
            converted[table] = _from_torchrec(table, sharding)
    return converted
