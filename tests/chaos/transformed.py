"""Tensors that arrive in stripes, as deltas or quantised. A trainer's stamp sets their values."""

import numpy as np

import shardwire as sw

SHAPES = {"striped": (256, 4096), "sparse": (32, 4096), "matrix": (16, 512)}
QUANTIZE = {"matrix": "mxfp4"}
#: The column at which the second trainer's shards begin. It is inside a block of the matrix.
CUT = 240
BLOCK = 32
HALFWAY_BETWEEN_CODES = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]
NOISE = np.random.default_rng(0).integers(256, size=SHAPES["striped"], dtype=np.uint8)


def shards_of(rank, stamp):
    dice = np.random.default_rng(stamp)
    sparse = NOISE[: SHAPES["sparse"][0]].copy()
    sparse.flat[dice.integers(sparse.size, size=sparse.size // 200)] += 1
    whole = {
        "striped": NOISE + dice.integers(256, dtype=np.uint8),
        "sparse": sparse,
        "matrix": dice.standard_normal(SHAPES["matrix"], np.float32),
    }
    return {name: np.hsplit(one, [CUT])[rank] for name, one in whole.items()}


def in_mxfp4(matrix):
    blocks = matrix.reshape(len(matrix), -1, BLOCK)
    significands, exponents = np.frexp(abs(blocks).max(2))
    exponents += (significands >= 0.875) - 3
    scaled = abs(np.ldexp(blocks, -exponents[..., None]))
    below, above = (
        np.searchsorted(HALFWAY_BETWEEN_CODES, scaled, one) for one in ("left", "right")
    )
    codes = (np.where(below % 2, above, below) + 8 * (blocks < 0)).reshape(matrix.shape)
    packed = codes[:, ::2] + 16 * codes[:, 1::2]
    return {"matrix": packed.astype(np.uint8), "matrix_scale": (exponents + 127).astype(np.uint8)}


def as_received(stamps):
    """The whole tensors, from a stamp for each trainer."""
    parts = [shards_of(rank, stamp) for rank, stamp in enumerate(stamps)]
    whole = {name: np.hstack([one[name] for one in parts]) for name in SHAPES}
    return whole | in_mxfp4(whole["matrix"])


class Received:
    """A generator's shards, which are some of the rows of each tensor."""

    def __init__(self, dice):
        self.share = dice.choice([1, 1, 2])
        whole = as_received([0, 0])
        self.tensors = {name: np.zeros_like(self.own(one)) for name, one in whole.items()}
        self.shards = {
            name: sw.LocalShard(one, whole[name].shape, (0, 0))
            for name, one in self.tensors.items()
        }

    def own(self, tensor):
        return tensor[: len(tensor) // self.share]

    def wrong_names(self, seen):
        """`seen` has the stamps that the other tensors show. Mixed ones are reported there."""
        if any(len(stamps) != 1 or stamps[0] < 0 for stamps in seen):
            return []
        wanted = as_received([stamps[0] for stamps in seen])
        return [name for name, one in self.tensors.items() if (one != self.own(wanted[name])).any()]
