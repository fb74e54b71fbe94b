"""The limits of docs/reference/limits.md on buffers, publishers and subscribers."""

from collections.abc import Mapping

import numpy as np
import pytest

import shardwire as sw
from shardwire._globs import GlobSet


class Countless(Mapping):
    """Too many weights, whose refusal must not cost a look at each."""

    def __len__(self):
        return 4_000_001

    def __iter__(self):
        raise AssertionError("the weights were listed")

    def __getitem__(self, name):
        raise KeyError(name)


@pytest.fixture
def publisher():
    return sw.Publisher({"w": np.ones(2)}, snapshot=False)


def test_too_many_tensors(publisher):
    with pytest.raises(ValueError, match="more than 4000000 tensors; "):
        sw.Publisher(Countless(), snapshot=False)
    with pytest.raises(ValueError, match="more than 4000000 tensors; "):
        sw.Subscriber([publisher.handle], Countless())


def test_a_name_past_the_limit(publisher):
    name, tensor = "n" * 65_537, np.zeros(2)
    for make in [
        lambda: sw.Buffer(tensor, name=name),
        lambda: sw.Publisher({name: tensor}, snapshot=False),
        lambda: sw.Subscriber([publisher.handle], {name: tensor}),
    ]:
        with pytest.raises(ValueError, match="the limit is 65536; ") as refusal:
            make()
        assert len(str(refusal.value)) < 1000


def test_a_name_at_the_limit():
    name, target = "n" * 65_536, np.zeros(2)
    publisher = sw.Publisher({name: np.ones(2)}, snapshot=False)
    publisher.publish(1)
    assert sw.Subscriber([publisher.handle], {name: target}).pull().get() == 1
    assert target.tolist() == [1, 1]


def test_plain_names_and_patterns_mix_in_a_list_of_globs():
    names = ["a.0", "a.1", "b.0", "c[0]", "c0"]
    globs = ["a.0", "b.?", "c[0]"]
    with sw.Publisher({name: np.ones(2) for name in names}, snapshot=False) as publisher:
        publisher.publish(1)
        assert sorted(dict(sw.stream([publisher.handle], ignore=globs))) == ["a.1", "c[0]"]
    assert [name for name in names if name not in GlobSet(globs)] == ["a.1", "c[0]"]
