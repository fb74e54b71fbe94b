"""Traces the conversions by which transformers saves a model. Run with transformers 5.27."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch

from .._index_maps import IndexMap
from .._placeholders import Placeholder
from .._tracing import Trace
from ._rearranged import Rearrangement

# CLIP's and SigLIP's towers have these in published checkpoints, and engines expect them.
_TOWER_PREFIXES = "vision_model", "text_model"


class Held(NamedTuple):
    """A tensor as transformers holds it in memory."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class Saved(NamedTuple):
    """A tensor of the checkpoint."""

    inputs: Sequence[Held]
    how: Rearrangement | Exception | None
    """None for its one input as it is, or else the reason why it cannot be traced."""


class _TracedOperations:
    """Stands for all operations of one converter, and traces them once for each set of shapes.

    Tracing each layer's experts anew would take many seconds.
    """

    supports_many_to_many = True

    def __init__(self, operations: Sequence[Any]) -> None:
        self._operations = operations
        self._traced: dict[object, Mapping[str, Rearrangement | Exception | None]] = {}

    def __deepcopy__(self, _: object) -> Self:
        return self

    @property
    def reverse_op(self) -> Self:
        """The operations are reversed only when they are traced, since that may fail."""
        return self

    def convert(self, given: Mapping[str, Sequence[Held]], **context: Any) -> dict[str, Saved]:
        inputs = [one for group in given.values() for one in group]
        key = tuple((pattern, one[1:]) for pattern, group in given.items() for one in group)
        if key not in self._traced:
            try:
                self._traced[key] = self._trace(given, inputs, context)
            except Exception as failure:
                self._traced[key] = dict.fromkeys(context["target_patterns"], failure)
        return {pattern: Saved(inputs, how) for pattern, how in self._traced[key].items()}

    def _trace(
        self, given: Mapping[str, Sequence[Held]], inputs: Sequence[Held], context: Any
    ) -> dict[str, Rearrangement | None]:
        shapes = {str(number): one.shape for number, one in enumerate(inputs)}
        results: dict[str, Any] = {}

        def convert(placeholders: Any) -> None:
            values = {key: [next(placeholders)[1] for _ in group] for key, group in given.items()}
            for forward in reversed(self._operations):
                operation = copy.copy(forward.reverse_op)
                # With this set, a transpose lets either layout load and is left out of saving.
                # Engines take only the layout that was published.
                if getattr(operation, "check_dims", False):
                    operation.check_dims = False
                values = operation.convert(values, **context)
            results.update(values)

        sources = [
            (name, Placeholder.of_source(name, one.dtype, one.shape))
            for name, one in zip(shapes, inputs, strict=True)
        ]
        Trace(sources, set()).run(convert)
        traced: dict[str, Rearrangement | None] = {}
        for pattern, result in results.items():
            one = result[0] if isinstance(result, list) else result
            if not isinstance(one, Placeholder) or any(old != new for old, new in one.dtypes):
                raise ValueError("it makes new values")
            is_same = len(inputs) == 1 and one.origin == IndexMap.whole("0", inputs[0].shape)
            traced[pattern] = None if is_same else Rearrangement(one.origin, shapes)
        return traced


def _is_in_checkpoint(change: Any, is_text_part: bool) -> bool:
    """Whether the checkpoint has the prefix that a `PrefixChange` would take off in loading."""
    if change.scope_prefix is None:
        return is_text_part and change.prefix_to_remove is not None
    prefix = change.prefix_to_remove
    return prefix in _TOWER_PREFIXES and change.scope_prefix.rpartition(".")[2] != prefix


class Conversions:
    """Those of a model on the meta device, which may be the text part of the checkpoint's."""

    def __init__(self, model: Any, is_text_part: bool) -> None:
        from transformers import conversion_mapping, core_model_loading

        self._revert = core_model_loading.revert_weight_conversion
        self._model = model
        model._weight_conversions = [
            one
            for one in conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
            if not isinstance(one, getattr(core_model_loading, "PrefixChange", ()))
            or _is_in_checkpoint(one, is_text_part)
        ]
        for one in model._weight_conversions:
            if isinstance(one, core_model_loading.WeightConverter):
                one.operations = [_TracedOperations(one.operations)]
        self.held = {
            name: Held(name, one.dtype, tuple(one.shape))
            for name, one in model.state_dict().items()
            if isinstance(one, torch.Tensor)
        }

    def saved(self, held: Mapping[str, Held]) -> dict[str, Saved]:
        return {
            name: Saved([one], None) if isinstance(one, Held) else one
            for name, one in self._revert(self._model, dict(held)).items()
        }
