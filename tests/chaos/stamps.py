"""Contents in which each word says who wrote it, when, and where it belongs."""

import collections
import math

import numpy as np

POISON = -7


def stamp(life, number):
    return (life << 20 | number) << 24


def places(shape):
    return np.arange(math.prod(shape), dtype=np.int64).reshape(shape)


def stamps_in(words, their_places):
    """One stamp, if the words are all of one writing and in their places."""
    found = words - their_places
    return sorted({int(found.min()), int(found.max())})


class Quarantine:
    """Watches memory whose operation has had its result."""

    def __init__(self, line):
        self.line = line
        self.watched = collections.deque(maxlen=24)

    def add(self, memory, operation):
        memory[...] = POISON
        self.watched.append((memory, operation))
        if len(self.watched) == self.watched.maxlen:
            memory, operation = self.watched.popleft()
            if (memory != POISON).any():
                self.line.tell("late_bytes", after=operation)
