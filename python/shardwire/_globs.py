"""Shell-style patterns for the names of tensors."""

import fnmatch
import re
from collections.abc import Iterable


def as_globs(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


class GlobSet:
    """`name in globs` says whether the name fits one of them.

    A plain name is looked up and not tried, so a list with each of a model's names takes no longer
    than a short one.
    """

    def __init__(self, globs: str | Iterable[str] = ()) -> None:
        self._names = set(as_globs(globs))
        patterns = {one for one in self._names if re.search(r"[*?[]", one)}
        self._names -= patterns
        self._patterns = [re.compile(fnmatch.translate(one)) for one in patterns]

    def __contains__(self, name: str) -> bool:
        return name in self._names or any(one.match(name) for one in self._patterns)
