"""Holds a history against the five promises. Each rule yields a complaint and its evidence."""

import collections
import math

from .history import History

#: How much more a member may hold at a calm than at the first one after its first storm.
LEAK_ALLOWANCE = {
    "resident_bytes": 48 << 20,
    "descriptors": 48,
    "threads": 48,
    "mappings": 300,
    "registered_bytes": 48 << 20,
}


def buffers_give_their_bytes(history):
    for read in history.named("read", outcome="ok"):
        if read["seen"] != [read["expected"]]:
            yield "a read succeeded with other bytes", read


def pulls_give_one_version(history):
    published = {one["stamp"]: one for one in history.named("publish")}
    for pull in history.named("pull", outcome="ok") + history.events["held"]:
        parts = [[published.get(stamp) for stamp in seen] for seen in pull["seen"]]
        if any(len(part) != 1 or part[0] is None for part in parts):
            yield "a shard is not of one published version", pull
        elif any(
            (one["rank"], one["version"], one["job"]) != (rank, pull["version"], parts[0][0]["job"])
            for rank, (one,) in enumerate(parts)
        ):
            yield "the shards are of different versions or jobs", pull
        elif pull.get("replica", [pull["version"]]) != [pull["version"]]:
            yield "a replicated tensor came from a rank on which it differed", pull
        elif pull.get("wrong"):
            yield "stripes, deltas or quantising gave other values", pull


def ranks_hold_one_plan(history):
    plans = {}
    for rank in history.events["settled"]:
        if not rank["is_exact"]:
            yield "a rank's shards are not those of its plan", rank
        if plans.setdefault((*rank["group"], rank["step"]), rank["plan"]) != rank["plan"]:
            yield "ranks came out of one reshard with different plans", rank


def gets_give_the_last_put(history):
    puts = {one["stamp"]: one for one in history.named("put")}
    landed = collections.defaultdict(list)
    for put in history.named("put", outcome="ok"):
        landed[put["edition"], put["key"]].append(put)
    for get in history.named("get"):
        before = [one for one in landed[get["edition"], get["key"]] if one["ended"] < get["time"]]
        if get["outcome"] == "NotFoundError" and before:
            yield "a key that was put has gone", get
        if get["outcome"] != "ok":
            continue
        put = puts.get(get["seen"][0])
        if len(get["seen"]) != 1 or put is None or put["key"] != get["key"]:
            yield "a get gave something that nobody put", get
        # A put that failed may take effect at any later time.
        elif put["outcome"] == "ok" and before and put["ended"] < before[-1]["time"]:
            yield "a get gave a value that had been replaced", get


def memory_is_quiet(history):
    for event in history.events["late_bytes"]:
        yield "memory was touched after a result", event


def stale_handles_fail(history):
    drops = {one["stamp"]: one["ended"] for one in history.named("drop", outcome="ok")}
    for one in history.named("read", "write", outcome="ok"):
        if min(drops.get(one["stamp"], math.inf), history.deaths[one["peers"][0]]) < one["time"]:
            yield "a stale handle succeeded", one


def operations_end_in_time(history):
    for one in history.named():
        end = min(one["ended"], history.deaths[one["life"]])
        running = end - one["time"] - history.seconds_frozen(one["life"], one["time"], end)
        if running > one["timeout"] + 2 * history.patience:
            yield f"an operation took {running:.1f} s", one


def faults_stay_local(history):
    drops = {one["stamp"]: one["time"] for one in history.named("drop")}
    for one in history.named():
        is_due = {
            "ok": True,
            "unfinished": True,
            "NotFoundError": one["name"] == "get",
            "MismatchError": one["outcome"] == "MismatchError" and history.met_a_slip(one),
            "StaleHandleError": drops.get(one.get("stamp"), math.inf) < one["ended"],
            "DeadlineError": one["timeout"] < history.patience,
        }.get(one["outcome"], one["name"] == "reshard" and one["timeout"] < history.patience)
        if not is_due and history.role_of(one) != "stranger" and not history.was_disturbed(one):
            yield "an operation failed that no fault had touched", one
    for death in history.events["dead"]:
        if not death["was_killed"]:
            yield "a member died by itself", death
    for event in history.events["exception"]:
        yield "a member met an exception that it did not expect", event
    for calm in history.events["calm"]:
        for life, name in calm.get("failing", []):
            yield f"no {name} succeeded in a calm", history.births[life] | {"time": calm["time"]}


def strangers_get_nothing(history):
    for one in history.named(outcome="ok"):
        if history.role_of(one) == "stranger":
            yield "a stranger succeeded", one


def nothing_leaks(history):
    first = {}
    for number, calm in enumerate(history.events["calm"]):
        if calm["extra_processes"]:
            yield f"{calm['extra_processes']} processes were left", {"time": calm["time"]}
        for census in calm.get("census", []) if number > 0 else []:
            before = first.setdefault(census["life"], census)
            for name, allowance in LEAK_ALLOWANCE.items():
                if census[name] > before[name] + allowance:
                    yield f"{name} grew from {before[name]}", census | {"time": calm["time"]}


def each_transport_was_used(history):
    censuses = [one for calm in history.events["calm"] for one in calm.get("census", [])]
    start = history.events["start"][0]
    for name in start["transports"]:
        if not any(name in one["transports"] for one in censuses):
            yield f"nothing moved by {name}, so the run says nothing of it", start


def each_way_to_pull_was_used(history):
    used = {way for pull in history.named("pull", outcome="ok") for way in pull.get("ways", [])}
    start = history.events["start"][0]
    for way in set(start.get("ways", [])) - used:
        yield f"no bytes were {way}, so the run says nothing of that", start


RULES = {
    "promise 1": [
        buffers_give_their_bytes,
        pulls_give_one_version,
        ranks_hold_one_plan,
        gets_give_the_last_put,
    ],
    "promise 2": [memory_is_quiet],
    "promise 3": [stale_handles_fail],
    "promise 4": [operations_end_in_time, faults_stay_local],
    "promise 5": [strangers_get_nothing],
    "leaks": [nothing_leaks],
    "coverage": [each_transport_was_used, each_way_to_pull_was_used],
}


def check(events):
    """Gives (what was broken, how, the evidence) for each violation."""
    history = History(events)
    return [
        (promise, *violation)
        for promise, rules in RULES.items()
        for rule in rules
        for violation in rule(history)
    ]
