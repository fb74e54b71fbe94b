"""The counters by which a zero-copy publisher notices writes to its tensors."""

import gc

import pytest
import torch
from torch import nn

import shardwire as sw
from shardwire._offering import WeightSource

OPTIMIZERS = [{"foreach": False}, {"foreach": True}, {"fused": True}]


class Counts:
    def __init__(self, weights):
        self.offer = WeightSource(weights).first()[0]
        self.watch = self.offer.counters.watch_optimizers()
        self._before = self.now()

    def now(self):
        listed = self.offer.listing.native
        return [listed.write_count(index) for index in range(len(listed))]

    def risen(self):
        return [now != before for now, before in zip(self.now(), self._before, strict=True)]


def test_a_counter_is_the_version_and_outlives_its_tensor():
    weights = {"w": torch.zeros(2), "p": nn.Parameter(torch.zeros(2))}
    counts = Counts(lambda: weights)
    for _ in range(3):
        weights["w"][1:].add_(1)
    assert counts.now() == [weights["w"]._version, weights["p"]._version] == [3, 0]
    weights.clear()
    gc.collect()
    assert [torch.zeros(2).add_(1) for _ in range(100)] and counts.now() == [3, 0]


@pytest.mark.parametrize("options", OPTIMIZERS)
@pytest.mark.parametrize(
    "weights_of",
    [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: {name: one.data for name, one in model.named_parameters()},
    ],
)
def test_a_step_counts_for_the_parameters_that_it_writes(weights_of, options):
    model = nn.Linear(2, 2)
    model.bias.requires_grad = False
    counts, optimizer = Counts(weights_of(model)), torch.optim.Adam(model.parameters(), **options)
    model(torch.ones(2)).sum().backward()
    assert counts.risen() == [False, False]
    optimizer.step()
    assert counts.risen() == [True, False]


def test_a_step_whose_own_hook_publishes_does_not_count():
    model, made = nn.Linear(2, 2), []
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    optimizer.register_step_post_hook(lambda *_: made.append(Counts(model)))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert made[0].risen() == [False, False]


def test_views_have_a_counter_only_if_all_that_shares_it_is_published():
    whole = torch.zeros(4)
    with torch.inference_mode():
        frozen = torch.zeros(2)
    assert Counts({"half": whole[:2], "frozen": frozen}).now() == [None, None]
    assert Counts({"first": whole[:2], "second": whole[2:]}).now() == [0, 0]


@pytest.mark.parametrize("options", OPTIMIZERS)
def test_a_step_with_no_retract_fails_the_pull_though_it_changes_one_element(options):
    model, target = nn.Embedding(1 << 20, 1), {"weight": torch.zeros(1 << 20, 1)}
    optimizer = torch.optim.Adam(model.parameters(), **options)
    publisher = sw.Publisher(model, snapshot=False)
    subscriber = sw.Subscriber([publisher.handle], target)
    publisher.publish(1)
    model(torch.tensor([123_457])).sum().backward()
    assert subscriber.pull().get() == 1
    subscriber.invalidate()
    optimizer.step()
    with pytest.raises(sw.Error, match="'weight'.*retract"):
        subscriber.pull().get()
