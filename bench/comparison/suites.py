"""Which jobs are run, and who meets whom."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from . import contestants, jobs
from .contestants import MEMORIES, shardwire_in_python
from .crews import Crew
from .heats import Heat, Makers, run_heats
from .jobs import Job
from .programs import Perftest, TimedReads

SIZES = [8, 512, 32 << 10, 1 << 20, 8 << 20, 64 << 20]


class OtherJob:
    """Shardwire on a job of its own, as the peer of Shardwire on the usual one."""

    def __init__(self, path: str, memory: str, job: Job, notes: dict[str, int]) -> None:
        self._crew: Crew = shardwire_in_python(path, job.ranks, memory)
        self._job, self._notes = job, notes

    def load(self, _: Job) -> None:
        self._crew.load(self._job)

    def turn(self, repeat: int) -> float:
        seconds = self._crew.turn(repeat)
        self._notes[self._job.name] = max(self._crew.ask_all("staging_bytes"))
        return seconds

    def close(self) -> None:
        self._crew.close()


class FirstPull:
    """In new processes each time. Making the publishers and the subscribers is timed too."""

    def __init__(self, memory: str) -> None:
        self._memory = memory

    def load(self, job: Job) -> None:
        self._job = job

    def turn(self, repeat: int) -> float:
        with closing(shardwire_in_python("host", 4, self._memory, "FirstSync")) as crew:
            crew.load(self._job)
            return crew.turn(1)

    def close(self) -> None:
        pass


@dataclass
class Suites:
    build: Path
    path: str
    peers: list[str] | None
    layers: int
    rounds: int

    def reference(self) -> list[Heat]:
        job, path = self._reference_job(), self.path
        ours: Makers = {
            f"Shardwire, {memory}": partial(shardwire_in_python, path, 4, memory)
            for memory in ([*MEMORIES, "shared"] if path == "host" else ["ordinary"])
        }
        peers = contestants.libraries(path, 4, job.bytes) | contestants.bare_loop(path)
        peers |= contestants.limit(self.build, path) if path == "host" else {}
        return run_heats([job], path, ours, self._chosen(peers), self.rounds)

    def first_pull(self) -> list[Heat]:
        heats = []
        for memory in MEMORIES:
            ours: Makers = {f"Shardwire, {memory}": partial(FirstPull, memory)}
            warm: Makers = {"a warm pull": partial(shardwire_in_python, "host", 4, memory)}
            job = replace(self._reference_job(), name="first pull")
            heats += run_heats([job], "host", ours, warm, self.rounds)
        return heats

    def narrowing(self) -> list[Heat]:
        plain = self._reference_job()
        narrowed = replace(plain, name="fp32 source", is_narrowed=True)
        return [
            self._against_itself(plain, narrowed, self.path, memory)
            for memory in (MEMORIES if self.path == "host" else ["ordinary"])
        ]

    def scaling(self) -> list[Heat]:
        """Ordinary memory, since only that needs staging."""
        layers, small = max(self.layers * 19 // 28, 1), [((64, 256), 0), ((64, 256), 1)]
        return [
            self._against_itself(
                jobs.reshard(f"a tenth of the {what}", matrices),
                jobs.reshard(f"ten times the {what}", matrices * 10),
                "host",
                "ordinary",
            )
            for what, matrices in [
                ("model", jobs.LAYER * layers),
                ("tensors", small * layers * 100),
            ]
        ]

    def reads(self) -> list[Heat]:
        singles, batch, path = [*map(jobs.one_read, SIZES)], jobs.batch(10_000, 4096), self.path
        ours = contestants.shardwire_in_cpp(self.build, path)
        peers = contestants.libraries(path, 2, SIZES[-1]) | contestants.ucx(self.build, path)
        limit = self._chosen(contestants.limit(self.build, path))
        limited = [singles[-1], batch] if path == "host" else singles[-1:]
        python: Makers = {"Python": partial(shardwire_in_python, path, 2, "ordinary")}
        return [
            *run_heats([*singles, batch], path, ours, self._chosen(peers), self.rounds),
            *run_heats(limited, path, ours, limit, self.rounds),
            *run_heats(singles, path, ours, self._chosen(python), self.rounds),
        ]

    def verbs(self) -> list[Heat]:
        """Inside the VM, where a turn must be long to outlast the emulator's jitter."""
        program, variables = self.build / "bin/timed_reads", {"SHARDWIRE_TRANSPORT": "verbs"}
        reads = partial(TimedReads, program, "read", "ordinary", variables)
        work = [jobs.one_read(8), jobs.one_read(1 << 20), jobs.batch(32, 1 << 20)]
        return run_heats(
            work, "verbs", {"Shardwire": reads}, {"perftest": Perftest}, self.rounds, 0.5
        )

    def _reference_job(self) -> Job:
        return jobs.reshard("reference", jobs.EMBEDDING + jobs.LAYER * self.layers)

    def _chosen(self, peers: Makers) -> Makers:
        wanted = peers if self.peers is None else self.peers
        return {name: make for name, make in peers.items() if name.split(",")[0] in wanted}

    def _against_itself(self, usual: Job, other: Job, path: str, memory: str) -> Heat:
        staging: dict[str, int] = {}
        own, peer = (partial(OtherJob, path, memory, job, staging) for job in (usual, other))
        ours: Makers = {f"Shardwire, {memory}": own}
        (heat,) = run_heats([usual], path, ours, {other.name: peer}, self.rounds)
        return replace(heat, staging_bytes=staging if memory == "ordinary" else {})
