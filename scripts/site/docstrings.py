"""Finds the public Python names whose docstrings leave something out."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

# Only Shardwire makes objects of these classes, so their constructors are no part of the interface.
NOT_CONSTRUCTED = {
    *("ActorMesh", "CheckpointSource", "Context", "Endpoint", "Future", "Handle", "OfferedTensor"),
    *("ProcMesh", "PublisherHandle", "Sharding", "Store", "TableShard", "WeightStream"),
}


class HideConstructors(griffe.Extension):  # type: ignore[misc]
    def on_class(self, *, cls: Any, **_: Any) -> None:
        if cls.name in NOT_CONSTRUCTED:
            cls.members.pop("__init__", None)


def _gaps(name: str, found: Any, needs_thread_rules: bool) -> Iterator[str]:
    if not found.docstring:
        yield f"{name} has no docstring"
        return
    text = found.docstring.value
    is_called = found.is_function or (found.is_class and name not in NOT_CONSTRUCTED)
    for parameter in found.parameters if is_called else []:
        is_listed = re.search(rf"(?m)^    \**{parameter.name}( \(.*\))?:", text)
        if parameter.name not in ("self", "cls") and not is_listed:
            yield f"{name} does not describe its argument {parameter.name}"
    if needs_thread_rules and "Threads:" not in text:
        yield f"{name} has no section Threads:"


def undescribed(module: str, folder: Path) -> Iterator[str]:
    loaded = griffe.load(module, search_paths=[folder], resolve_aliases=True)
    for name in loaded.exports:
        found = loaded[name]
        yield from _gaps(name, found, needs_thread_rules=not name.endswith("Error"))
        for key, member in found.all_members.items() if found.is_class else []:
            if not key.startswith("_") and (member.is_function or "property" in member.labels):
                yield from _gaps(f"{name}.{key}", member, needs_thread_rules=False)
