"""A recorded history, sorted into lives, operations and faults."""

import collections
import math


class History:
    def __init__(self, events):
        self.events = collections.defaultdict(list)
        self.operations = collections.defaultdict(list)
        pending = {}
        for event in events:
            self.events[event["kind"]].append(event)
            if event["kind"] == "begin":
                pending[event["life"]] = event | {"outcome": "unfinished", "ended": math.inf}
                self.operations[event["name"]].append(pending[event["life"]])
            elif event["kind"] == "end":
                begun = pending.pop(event["life"])
                begun.update(event, time=begun["time"], ended=event["time"])
        self.publishes = collections.defaultdict(list)
        for one in self.operations["publish"]:
            self.publishes[one["life"]].append(one)
        self.patience = self.events["start"][0]["patience"]
        self.births = {one["life"]: one for one in self.events["born"]}
        self.kills = collections.defaultdict(lambda: math.inf)
        self.kills.update((one["life"], one["time"]) for one in self.events["kill"])
        self.deaths = collections.defaultdict(lambda: math.inf)
        self.deaths.update((one["life"], one["time"]) for one in self.events["dead"])

    def named(self, *names, outcome=None):
        found = (one for name in names or list(self.operations) for one in self.operations[name])
        return [one for one in found if outcome in (None, one["outcome"])]

    def role_of(self, event):
        return self.births[event["life"]]["role"]

    def seconds_frozen(self, life, begin, end):
        return sum(
            max(min(one.get("until", math.inf), end) - max(one["time"], begin), 0)
            for one in self.events["freeze"]
            if one["life"] == life
        )

    def met_a_slip(self, pull):
        """Whether one of its sources may have offered a version that it had spoiled."""
        for life in pull["peers"]:
            earlier = [one for one in self.publishes[life] if one["time"] <= pull["ended"]]
            # A snapshot is offered until two more have been published.
            begun = sum(one["ended"] < pull["time"] for one in earlier)
            if any(one.get("slip") in ("replica", "write") for one in earlier[max(begun - 2, 0) :]):
                return True
        return False

    def was_disturbed(self, operation):
        """Whether a fault touched one of its parties, during it or shortly before."""
        lives = {operation["life"], *operation["peers"]}
        if not lives <= self.births.keys():
            return True
        hosts = {self.births[life]["host"] for life in lives}
        spans = [(self.kills[life], math.inf) for life in lives]
        spans += [(self.births[life]["time"],) * 2 for life in lives]
        spans += [
            (one["time"], one.get("until", math.inf))
            for kind in ("freeze", "volume", "cut", "overlap")
            for one in self.events[kind]
            if one.get("life") in lives or hosts.issuperset(one.get("hosts", [None]))
        ]
        # TCP backs off for about as long as it was cut, and a peer may have a deadline to sit out.
        return any(
            begin <= operation["ended"] and operation["time"] <= 2 * end - begin + self.patience
            for begin, end in spans
            if begin != math.inf
        )
