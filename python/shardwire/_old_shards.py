"""Stops a PyTorch optimizer before it updates a table's shard that has moved."""

import functools
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from ._errors import MismatchError
from ._shardings import Placed
from ._tensors import is_torch

# The table of each storage that has been left behind. Views and parameters share their storage.
_retired: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def _refuse_old_shards(optimizer: Any, *_: object) -> None:
    if not _retired:
        return
    torch = sys.modules["torch"]
    for group in optimizer.param_groups:
        for parameter in (one for one in group["params"] if one.grad is not None):
            for tensor in (parameter, *optimizer.state.get(parameter, {}).values()):
                is_usual = type(tensor) in (torch.Tensor, torch.nn.Parameter)
                if not is_usual or tensor.layout != torch.strided:
                    continue
                if (table := _retired.get(tensor.untyped_storage())) is not None:
                    failure = MismatchError(
                        f"tensor '{table}': the optimizer has a shard that has moved, and its "
                        "update would be lost; take the shards again after each reshard, as in the "
                        "rebuild hook, and give the new ones to the model and its optimizer"
                    )
                    failure.tensor, failure.tensors = table, [table]
                    raise failure


@functools.cache
def _watch_optimizers() -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(_refuse_old_shards)


class LentShards:
    """The PyTorch tensors that one `Tables` has given out, for as long as they are in use."""

    def __init__(self) -> None:
        self._places: weakref.WeakKeyDictionary[Any, tuple[str, Placed]]
        self._places = weakref.WeakKeyDictionary()

    def add(self, table: str, place: Placed, tensors: Iterable[Any]) -> None:
        for tensor in filter(is_torch, tensors):
            self._places[tensor.untyped_storage()] = table, place

    def retire_all_but(self, plan: Mapping[str, list[Placed]]) -> None:
        current = {(table, place) for table, places in plan.items() for place in places}
        for storage, (table, place) in list(self._places.items()):
            if (table, place) not in current:
                _retired[storage] = table
                del self._places[storage]
                _watch_optimizers()
