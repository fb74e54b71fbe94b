"""Getting a stored state dict into a module, which ends up as `load_state_dict` would leave it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ._loading import _derives, _is_overridden, _transforms
from ._staging import writing_to
from ._weights import EXTRA_STATE, live, map_local, with_extra_state
from ._wrappers import Names, unwrapped

Loader = Callable[[Mapping[Any, Any]], None]


def _has_loading_code(root: Any) -> bool:
    return _is_overridden(root.load_state_dict, torch.nn.Module.load_state_dict) or any(
        _transforms(part) or _derives(part) for part in root.modules()
    )


def destination_of(module: Any) -> tuple[Mapping[str, Any], Loader]:
    """The tensors to fill, and a function to call with the whole state once they are filled."""
    root = unwrapped(module)
    if not _has_loading_code(root):

        def set_extra_state(state: Mapping[Any, Any]) -> None:
            for name, part in with_extra_state(module).items():
                if name in state:
                    part.set_extra_state(state[name])

        return live(module), set_extra_state

    # Its code expects what its `state_dict` gives, so copies of that are filled.
    names, own = Names(root, keeps_peft=True), root.state_dict()
    copies = {
        names.of_key(key): map_local(value, torch.clone)
        for key, value in own.items()
        if isinstance(value, torch.Tensor) and not key.endswith(EXTRA_STATE)
    }

    def load(state: Mapping[Any, Any]) -> None:
        for key, value in own.items():
            own[key] = state.get(names.of_key(key), value)
        with writing_to([*root.parameters(), *root.buffers()]):
            root.load_state_dict(own)

    return copies, load
