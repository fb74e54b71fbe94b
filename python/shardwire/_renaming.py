"""A user's function that gives the sources' tensors other names."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable

from . import _core, _runtime
from ._destinations import Offered
from ._errors import plan_error
from ._lora_notes import BY_EXPERT, MARK
from ._wrappers import SPARE

Rename = Callable[[str], str | None]


def _answer(weak: "weakref.ref[Renaming]", names: Iterable[str]) -> list[str | None]:
    # Weak, or a function that refers to the subscriber would keep it for ever.
    if (renaming := weak()) is None:
        raise ReferenceError("the reader was collected; keep it until its operation is done")
    renaming.offered = list(names)
    try:
        return [renaming.new_name(name) for name in renaming.offered]
    except Exception as failure:
        renaming.failure = failure
        raise


class Renaming:
    """It asks the function once for each name, so that Python and the core see the same names."""

    def __init__(self, rename: Rename, is_wanted: Callable[[str], bool] | None = None) -> None:
        """A name that is not wanted is dropped without asking the function."""
        if not callable(rename):
            raise TypeError(
                f"rename is a {type(rename).__name__}; pass a function that takes a source's name "
                "and gives the new name, or None to drop it"
            )
        self._rename = rename
        self._is_wanted = is_wanted
        self._known: dict[str, str | None] = {}
        self._lock = threading.RLock()
        self.offered: list[str] = []
        """The sources' names when the core last asked."""
        self.failure: Exception | None = None
        """What the function last raised when the core asked."""

    def new_name(self, name: str) -> str | None:
        if self._is_wanted and not self._is_wanted(name):
            return None
        if MARK in name or name.endswith(BY_EXPERT):  # Only a reader that merges LoRA needs them.
            return name
        parts = name.split(".")
        if SPARE in parts and len(parts) > 1:
            # The function never sees these. They follow the tensor that they stand beside.
            behind = len(parts) - 1 - parts.index(SPARE)
            parts.remove(SPARE)
            if (new := self.new_name(".".join(parts))) is None:
                return None
            parts = new.split(".")
            parts.insert(max(len(parts) - behind, 0), SPARE)
            return ".".join(parts)
        with self._lock:
            if name not in self._known:
                if not isinstance(new := self._rename(name), str | None):
                    raise TypeError(
                        f"tensor '{name}': rename gave a {type(new).__name__}; give a str, or "
                        "None to drop it"
                    )
                self._known[name] = new
            return self._known[name]

    def of_offered(self, offered: Offered) -> Offered:
        """The list as the core will see it."""
        renamed, sources = [], dict[str, str]()
        for name, dtype, shape in offered:
            if (new := self.new_name(name)) is None:
                continue
            if (other := sources.setdefault(new, name)) != name:
                raise plan_error(
                    new,
                    f"rename gives this name to both '{other}' and '{name}'; give each its own, "
                    "or drop one",
                )
            renamed.append((new, dtype, shape))
        return renamed

    def serve(self) -> _core.Mailbox:
        """For one native subscriber or stream, which closes it."""
        return _runtime.current().serve("rename", functools.partial(_answer, weakref.ref(self)))
