"""A pickle can run code, so it must not travel unprotected beside the link, as tensors may."""

import numpy as np
import pytest

import shardwire as sw
from shardwire import _core, _messages


def test_the_pickle_of_a_message_with_large_tensors_stays_on_the_link():
    packed = _messages.pack(("a secret" * 100_000, np.zeros(1 << 20)))
    assert packed.attachment is not None
    assert b"a secret" * 100_000 in packed.value["$python"]


def test_a_pickle_that_is_too_large_for_the_link_is_not_loaded_if_it_has_changed():
    text = "x" * (5 << 20)
    value = _messages.pack(text).value
    pickled = bytes(_messages.pickle_apart(text)[0])

    def arriving(data):
        return [_core.Tensor.from_bytes("uint8", [len(data)], data)]

    assert _messages.unpack(value, arriving(pickled)) == text
    with pytest.raises(sw.Error, match="changed on the way"):
        _messages.unpack(value, arriving(pickled.replace(b"xx", b"xy", 1)))
