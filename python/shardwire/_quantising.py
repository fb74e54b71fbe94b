"""The arguments `quantize` and `fused`, and what they make of the sources' tensors."""

from collections.abc import Callable, Iterable, Mapping

from . import _core
from ._destinations import Offered
from ._globs import GlobSet

Fused = Iterable[Iterable[str]]

CASTABLE = frozenset({"float16", "bfloat16", "float32", "float64"})


class Quantising:
    def __init__(self, quantize: Mapping[str, str] | None, fused: Fused | None) -> None:
        given = {} if quantize is None else quantize
        if not isinstance(given, Mapping) or not all(
            isinstance(one, str) for pair in given.items() for one in pair
        ):
            raise TypeError("quantize maps globs to formats; pass {'*.weight': 'fp8_block'}")
        groups = None if fused is None else list(fused)
        if any(isinstance(one, str) for one in groups or ()):
            raise TypeError("fused must be a list of groups of names; pass one like [('w1', 'w3')]")
        self.native = list(given.items()), None if groups is None else list(map(list, groups))

    def of_offered(self, offered: Offered, is_wanted: Callable[[str], bool] = bool) -> Offered:
        """Each matrix that fits is replaced by its codes and its scales."""
        patterns = [(GlobSet([glob]), format) for glob, format in self.native[0]]
        stored = []
        for name, dtype, shape in offered:
            format = next((format for glob, format in patterns if name in glob), None)
            if format and dtype in CASTABLE and len(shape) >= 2 and is_wanted(name):
                stored += _core.describe_quantised(name, shape, format)[0]
            else:
                stored.append((name, dtype, shape))
        return stored
