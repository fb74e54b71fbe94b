"""Deals out faults, with a calm now and then in which everything must recover."""

import heapq
import itertools
import random
import signal
import time

FAULTS_BETWEEN_CALMS = 50
MUST_SUCCEED = {
    "trainer": ["publish"],
    "generator": ["pull"],
    "churner": ["read", "write", "drop"],
    "table_rank": ["reshard"],
    "store_launcher": ["supervise"],
    "store_client": ["put", "get"],
    "stranger": [],
}
#: Rank 0 of these is never killed, so that a leak has time to show.
ELDERS = {"generator", "churner", "table_rank", "store_client"}


class Storm:
    """The seed fixes the faults that are drawn. What they hit, in flight, is up to the machine."""

    def __init__(self, driver):
        self.driver = driver
        self.patience = driver.bed.patience
        self.dice = random.Random(driver.seed)
        self.mends = []
        self.numbers = itertools.count()
        self.struck = set()

    def run(self, faults):
        self.driver.begin_job()
        for member in self.driver.members:
            self.driver.start(member)
        self.calm()
        for number in range(1, faults + 1):
            self.strike()
            self.wait(self.dice.expovariate(12 / self.patience))
            if number % FAULTS_BETWEEN_CALMS == 0 or number == faults:
                self.calm()
                print(f"chaos: {number} of {faults} faults", flush=True)
        self.end()

    def strike(self):
        kinds = {self.freeze: 6, self.kill: 4, self.cut: 6, self.restart_job: 1, self.hit_volume: 2}
        kinds[self.overlap_jobs] = 1
        while not self.dice.choices(list(kinds), list(kinds.values()))[0]():
            self.wait(self.patience / 100)

    def outage(self):
        """Mostly brief, and sometimes longer than every deadline."""
        is_long = self.dice.random() < 0.1
        return self.patience * (self.dice.uniform(1, 1.6) if is_long else self.dice.random() / 3)

    def hold(self, victims, mend, seconds):
        self.struck.update(victims)
        due = self.driver.now() + seconds
        heapq.heappush(self.mends, (due, next(self.numbers), victims, mend))
        return True

    def wait(self, seconds):
        end = self.driver.now() + seconds
        while self.mends and self.mends[0][0] <= end:
            due, _, victims, mend = heapq.heappop(self.mends)
            time.sleep(max(due - self.driver.now(), 0))
            mend()
            self.struck.difference_update(victims)
        time.sleep(max(end - self.driver.now(), 0))

    def signal_for_a_while(self, member, pid, number, kind):
        fault = self.driver.record(kind, life=member.life, signal=number.name)
        member.host.ask("signal", pid=pid, number=number)

        def mend():
            if number == signal.SIGSTOP:
                member.host.ask("signal", pid=pid, number=signal.SIGCONT)
            fault["until"] = self.driver.now()

        return self.hold([member], mend, self.outage())

    def freeze(self):
        member = self.dice.choice(self.driver.members)
        is_free = member not in self.struck
        return is_free and self.signal_for_a_while(member, member.pid, signal.SIGSTOP, "freeze")

    def hit_volume(self):
        which, number = self.dice.randrange(2), self.dice.choice([signal.SIGSTOP, signal.SIGKILL])
        posted = self.driver.board.get("store")
        for member in self.driver.members:
            if posted and member.life == posted["life"] and member not in self.struck:
                return self.signal_for_a_while(member, posted["pids"][which], number, "volume")
        return False

    def replace(self, members, meanwhile=lambda: None):
        if self.struck.intersection(members):
            return False
        for member in members:
            self.driver.kill(member)
        meanwhile()

        def restart():
            for member in members:
                self.driver.start(member)

        return self.hold(members, restart, self.patience * self.dice.random() / 8)

    def kill(self):
        mortals = [one for one in self.driver.members if one.rank > 0 or one.role not in ELDERS]
        return self.replace([self.dice.choice(mortals)])

    def restart_job(self):
        trainers = [one for one in self.driver.members if one.role == "trainer"]
        return self.replace(trainers, self.driver.begin_job)

    def overlap_jobs(self):
        """A new job takes over one trainer's place, while the other's runs on for a while."""
        trainers = [one for one in self.driver.members if one.role == "trainer"]
        if self.struck.intersection(trainers):
            return False
        first, survivor = self.dice.sample(trainers, 2)
        fault = self.driver.record("overlap", life=survivor.life)
        self.driver.kill(first)
        self.driver.begin_job(self.driver.board["job"]["began"])
        self.driver.start(first)

        def mend():
            self.driver.kill(survivor)
            self.driver.start(survivor)
            fault["until"] = self.driver.now()

        return self.hold(trainers, mend, self.patience * self.dice.uniform(0.3, 0.6))

    def cut(self):
        bed = self.driver.bed
        links = set(self.dice.sample(bed.links, self.dice.randint(1, 2)))
        if self.struck & links:
            return False
        faults = [self.driver.record("cut") for _ in links]
        for fault, link in zip(faults, links, strict=True):
            fault["hosts"] = bed.set_link(link, is_up=False)

        def mend():
            for fault, link in zip(faults, links, strict=True):
                bed.set_link(link, is_up=True)
                fault["until"] = self.driver.now()

        return self.hold(links, mend, self.outage())

    def until(self, nothing_is_left):
        """Gives what is still left after a generous wait."""
        deadline = self.driver.now() + 15 * self.patience
        while (left := nothing_is_left()) and self.driver.now() < deadline:
            time.sleep(self.patience / 40)
        return left

    def calm(self):
        while self.mends:
            self.wait(self.patience / 40)
        began, members = self.driver.now(), self.driver.members
        failing = self.until(
            lambda: [
                [one.life, name]
                for one in members
                for name in MUST_SUCCEED[one.role]
                if one.successes.get(name, 0) < began and not one.has_ended.is_set()
            ]
        )
        # Each launcher has a keeper and two volumes.
        expected = len(members) + 3 * sum(one.role == "store_launcher" for one in members)
        extra = self.until(lambda: max(self.count_processes() - expected, 0))
        census = [{"life": one.life, **one.census} for one in members if one.census]
        self.driver.record("calm", failing=failing, extra_processes=extra, census=census)
        for member in members:
            if member.has_ended.is_set():
                self.driver.start(member)

    def count_processes(self):
        return sum(len(host.ask("descendants")) for host in self.driver.bed.hosts)

    def end(self):
        for member in self.driver.members:
            self.driver.kill(member)
        self.driver.record("calm", extra_processes=self.until(self.count_processes))
