"""From the tensors that transformers 5 holds in memory to those of the model's checkpoint."""

import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._errors import plan_error
from ._interfaces import interface_of
from ._rearranged import Rearranged, Rearrangement
from ._tensor_parts import CheckpointTensor
from ._transformers_conversions import Conversions, Held, Saved

Tensors = dict[str, CheckpointTensor]

_MEND = "publish a dict with the checkpoint's names and layouts"


def with_checkpoint_names(config: Any, tensors: Tensors) -> Tensors:
    """What transformers does not know passes unchanged, for the engine to take or refuse."""
    if config is None or not _has_conversions():
        return tensors
    with interface_of("transformers", "5.27"):
        for model_class, is_text_part in _model_classes(config):
            suspect = _first_converted(model_class, tensors)
            # The conversions of a model's parts are known only once it has been built.
            if suspect is None and not (is_text_part or model_class.config_class.sub_configs):
                return tensors
            try:
                model = _on_meta(model_class, config.get_text_config() if is_text_part else config)
            except Exception as failure:
                if suspect is None:
                    continue
                raise plan_error(
                    suspect,
                    f"its name in a checkpoint is unknown, since transformers cannot build "
                    f"{model_class.__name__} from the engine's config ({failure}); {_MEND}",
                ) from failure
            conversions = Conversions(model, is_text_part)
            saved = conversions.saved(conversions.held)
            known = sum(name in saved or name in conversions.held for name in tensors)
            # Otherwise the trainer probably has another class, which the next one may be.
            if 2 * known >= len(tensors) or suspect in conversions.held:
                return _converted(conversions, saved, tensors)
    return tensors


def _has_conversions() -> bool:
    """transformers 4 has none."""
    return all(map(importlib.util.find_spec, ["transformers", "transformers.conversion_mapping"]))


def _model_classes(config: Any) -> Iterator[tuple[Any, bool]]:
    """The classes that a trainer may have loaded it as, and whether each has just the text part."""
    import transformers
    from transformers.models.auto import modeling_auto

    names = [
        *(getattr(config, "architectures", None) or ()),
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type),
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type),
    ]
    text_type = config.get_text_config().model_type
    for name in dict.fromkeys(names):
        found: Any = getattr(transformers, name, None) if isinstance(name, str) else None
        if (own := getattr(found, "config_class", None)) is not None:
            yield found, own.model_type == text_type != config.model_type


def _first_converted(model_class: Any, tensors: Tensors) -> str | None:
    """A name that the conversions of the outer model may change. Finding it builds nothing."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    model_type = model_class.config_class.model_type
    for key in model_class.__name__, model_type, MODEL_MAPPING_NAMES.get(model_type):
        for forward in get_checkpoint_conversion_mapping(key) or ():
            try:
                rename = forward.reverse_transform().rename_source_key
            except NotImplementedError:
                return next(iter(tensors), None)
            for name in tensors:
                if rename(name)[1] is not None:
                    return name
    return None


def _on_meta(model_class: Any, config: Any) -> Any:
    # The engine's config may be of another class, and building a model changes its config.
    settings = config.to_dict() | {"model_type": model_class.config_class.model_type}
    own = model_class.config_class.from_dict(settings, attn_implementation="eager")
    with torch.device("meta"):
        return model_class(own)


def _shape_of(one: Saved) -> tuple[int, ...]:
    return one.how.shape if isinstance(one.how, Rearrangement) else one.inputs[0].shape


def _converted(conversions: Conversions, saved: Mapping[str, Saved], tensors: Tensors) -> Tensors:
    """`saved` is the checkpoint of the whole model, against which the offer is judged."""
    held = conversions.held
    as_held = {name for name in tensors if name in held and name not in saved}
    as_saved = {name for name in tensors if name in saved and name not in held}
    unclear = []
    for name in sorted(tensors.keys() & held.keys() & saved.keys()):
        if held[name].shape == _shape_of(saved[name]):
            if saved[name].how is not None or saved[name].inputs[0].name != name:
                unclear.append(name)
        elif tensors[name].shape == _shape_of(saved[name]):
            as_saved.add(name)
        elif tensors[name].shape == held[name].shape:
            as_held.add(name)
    if unclear and bool(as_held) == bool(as_saved):
        raise plan_error(
            unclear[0],
            "transformers holds it in another layout than its checkpoint does, and the offered "
            "names and shapes do not tell which this is; publish either the whole model as "
            "transformers holds it, or all tensors as the checkpoint has them",
        )
    if not as_held:
        return tensors
    given = {
        name: Held(name, one.dtype, tuple(one.shape))
        for name, one in tensors.items()
        if name not in as_saved
    }
    result = {name: one for name, one in tensors.items() if name in as_saved}
    unused = set(given)
    for name, one in conversions.saved(given).items():
        names = [source.name for source in one.inputs]
        _check(name, one, saved.get(name), given)
        if name in result:
            raise plan_error(names[0], f"it is also offered as '{name}'; offer only one of them")
        sources = [tensors[source] for source in names]
        how = one.how
        result[name] = Rearranged(how, sources) if isinstance(how, Rearrangement) else sources[0]
        unused.difference_update(names)
    if unused:
        raise plan_error(
            min(unused),
            "it and another offered tensor would have the same name in the checkpoint; offer only "
            "one of them",
        )
    return result


def _check(name: str, one: Saved, whole: Saved | None, given: Mapping[str, Held]) -> None:
    if isinstance(one.how, Exception):
        raise plan_error(
            one.inputs[0].name,
            f"transformers' conversion of it to '{name}' cannot be traced, as it does more than "
            f"move elements; {_MEND}",
        ) from one.how
    # transformers joins whatever it is given, and does not notice that something is missing.
    for source in whole.inputs if whole and len(whole.inputs) > 1 else ():
        if source.name not in given:
            raise plan_error(source.name, f"no source offers it, and '{name}' needs it; publish it")
