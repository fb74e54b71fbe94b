"""Starts and ends members, keeps their notice board, and records the history."""

import collections
import contextlib
import itertools
import json
import signal
import threading
import time
from dataclasses import dataclass, field

from .hosts import Host


@dataclass(eq=False)
class Member:
    role: str
    rank: int
    host: Host
    life: int = 0
    pid: int = 0
    is_doomed: bool = False
    has_ended: threading.Event = field(default_factory=threading.Event)
    #: When the last operation of each name that succeeded had begun.
    successes: dict = field(default_factory=dict)
    census: dict = field(default_factory=dict)


class Driver:
    def __init__(self, bed, seed, settings):
        self.bed = bed
        self.seed = seed
        self.settings = settings
        self.members = [
            Member(role, rank, bed.hosts[host])
            for role, hosts in bed.cast.items()
            for rank, host in enumerate(hosts)
        ]
        self.history = []
        self.board = {}
        self.lock = threading.RLock()
        self.counts = collections.defaultdict(itertools.count)
        self.lives = itertools.count(1)
        self.began = time.monotonic()

    def now(self):
        return time.monotonic() - self.began

    def record(self, kind, **facts):
        with self.lock:
            self.history.append({"time": self.now(), "kind": kind, **facts})
            return self.history[-1]

    def begin_job(self, began=None):
        """With the `began` of the job before, it publishes the same versions at the same times."""
        with self.lock:
            run = f"job {next(self.counts['job'])}"
            self.board["job"] = {"began": began or self.now(), "run": run}

    def start(self, member):
        member.life, member.is_doomed, member.successes = next(self.lives), False, {}
        member.has_ended.clear()
        settings = self.settings | {"SHARDWIRE_LISTEN": member.host.address}
        who = {"role": member.role, "rank": member.rank, "life": member.life}
        stream = member.host.request(
            "start", **who, seed=self.seed, patience=self.bed.patience, settings=settings
        )
        member.pid = json.loads(stream.readline())["pid"]
        self.record("born", **who, host=member.host.name)
        print("null", file=stream, flush=True)
        threading.Thread(target=self.listen, args=(member, stream), daemon=True).start()

    def kill(self, member):
        member.is_doomed = True
        self.record("kill", life=member.life)
        member.host.ask("signal", pid=member.pid, number=signal.SIGKILL)
        if not member.has_ended.wait(15 * self.bed.patience):
            raise TimeoutError(f"{member.role} {member.rank} has outlived SIGKILL")

    def listen(self, member, stream):
        with contextlib.suppress(OSError), stream:
            begun = None
            for text in iter(stream.readline, ""):
                if not text.endswith("\n"):
                    break
                message = json.loads(text)
                wants_answer = message.pop("wants_answer", False)
                with self.lock:
                    answer = self.hear(member, **message)
                if message["kind"] == "begin":
                    begun = answer
                elif message.get("outcome") == "ok":
                    member.successes[begun["name"]] = begun["time"]
                if wants_answer:
                    print(json.dumps(answer), file=stream, flush=True)
        self.record("dead", life=member.life, was_killed=member.is_doomed)
        member.has_ended.set()

    def hear(self, member, kind, **facts):
        match kind:
            case "post":
                self.board[facts["key"]] = facts["value"]
            case "look":
                keys = sorted(key for key in self.board if key.startswith(facts["prefix"]))
                return {key: self.board[key] for key in keys}
            case "count":
                return next(self.counts[facts["key"]])
            case "lives":
                return [one.life for one in self.members if one.role == facts["role"]]
            case "time":
                return self.now()
            case "census":
                member.census = facts
            case _:
                return self.record(kind, life=member.life, **facts)
