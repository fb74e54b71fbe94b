"""A warm publish and pull of 50,000 tensors of 4 KiB, beside one copy of as many bytes."""

import argparse
import itertools
from typing import Any

import torch
from turns import medians, timed

import shardwire as sw

TENSORS, SHAPE, ROUNDS = 50_000, (32, 64), 9
FORMS, MEMORIES = ["dict", "module"], ["ordinary", "shared"]


def make_weights(form: str, memory: str) -> tuple[Any, list[torch.Tensor]]:
    """As in a model of experts, each tensor has a layer of its own."""

    def layer() -> torch.nn.Module:
        return torch.nn.Linear(SHAPE[1], SHAPE[0], bias=False, dtype=torch.bfloat16)

    model = torch.nn.ModuleList(
        torch.nn.ModuleList(layer() for _ in range(500)) for _ in range(TENSORS // 500)
    )
    if memory == "shared":
        sw.share(model)
    state = model.state_dict()
    return model if form == "module" else state, list(state.values())


class Trainer(sw.Actor):
    def __init__(self, form: str, memory: str) -> None:
        weights, self.tensors = make_weights(form, memory)
        self.publisher = sw.Publisher(weights, snapshot=False)

    @sw.endpoint
    def handle(self) -> sw.PublisherHandle:
        return self.publisher.handle

    @sw.endpoint
    def step(self, version: int) -> float:
        """Gives the seconds that retracting and publishing took."""
        seconds = timed(self.publisher.retract)
        torch._foreach_zero_(self.tensors)
        torch._foreach_add_(self.tensors, version)
        return seconds + timed(lambda: self.publisher.publish(version))


def measure(form: str, memory: str) -> dict[str, float]:
    source = torch.ones(TENSORS, *SHAPE, dtype=torch.bfloat16)
    target, version = torch.zeros_like(source), 0
    with sw.spawn_procs({"n": 1}) as procs:
        trainer = procs.spawn("trainer", Trainer, form, memory)
        weights, tensors = make_weights(form, memory)
        subscriber = sw.Subscriber([trainer.handle.call_one().get()], weights)

        def publish() -> float:
            nonlocal version
            version += 1
            return float(trainer.step.call_one(version).get())

        def pull() -> float:
            seconds = timed(lambda: subscriber.pull(version).get())
            if not torch.stack(tensors, out=target).eq(version).all():
                raise SystemExit("wrong bytes arrived")
            return seconds

        trials = {"publish": publish, "pull": pull}
        return medians(trials | {"copy": lambda: timed(lambda: target.copy_(source))}, ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--memories", nargs="+", choices=MEMORIES, default=MEMORIES)
    options = parser.parse_args()
    print(f"{'50,000 tensors':<18}{'copy':>10}{'pull':>18}{'retract, publish':>18}")
    for form, memory in itertools.product(options.forms, options.memories):
        took = measure(form, memory)
        cells = [
            f"{took[one] * 1e3:>8.1f} ms{took[one] / took['copy']:>6.1f}x"
            for one in ("pull", "publish")
        ]
        print(f"{f'{form}, {memory}':<18}{took['copy'] * 1e3:>7.1f} ms", *cells, sep="", flush=True)


if __name__ == "__main__":
    main()
