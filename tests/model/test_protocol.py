"""Checks the Promela models of weight sync with spin, with and without each of their rules."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Model:
    file: str
    defines: tuple[str, ...] = ()

    def __add__(self, defines):
        return Model(self.file, (*self.defines, *defines.split()))

    def __str__(self):
        return "-".join((Path(self.file).stem, *self.defines))


# Rank 0 lends its tensors and rank 1 has two snapshot slots, unless the defines say otherwise.
PULL = Model("pull.pml")
ZERO_COPY = PULL + "ZERO_COPY_RANKS=2 SLOTS=1"
SNAPSHOTS = PULL + "ZERO_COPY_RANKS=0"
RESTART = PULL + "RESTARTS VERSIONS=2 ELEMENTS=1"
BARE_RESTART = RESTART + "WITHOUT_LAUNCHER"
RETRACT = Model("retract.pml") + "LIVENESS"

WRONG_SHARD = "assertion violated each_shard_is_as_granted"
TWO_VERSIONS = "assertion violated all_are_of_one_version"
TWO_RUNS = "assertion violated all_are_of_one_run"
WITNESS = "assertion violated !(is_witness)"
PULL_NEVER_ENDS = "acceptance cycle against pull_ends"
RETRACT_NEVER_ENDS = "acceptance cycle against retract_ends"


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    return output


def search(model, folder, optimize=False, depth=10_000, megabytes=1500, storage=()):
    """Gives the first violation, or None if a complete search has found none.

    After a violation, `spin DEFINES -t -p FILE` in that folder replays the steps to it.
    """
    for source in Path(__file__).parent.glob("*.pml"):
        shutil.copy(source, folder)
    run(folder, "spin", *(f"-D{one}" for one in model.defines), "-a", model.file)
    has_claim = "LIVENESS" in model.defines
    # A short search takes less time than optimizing its verifier would.
    flags = ["-O1" if optimize else "-O0", "-pipe", "-w", f"-DMEMLIM={megabytes}", *storage]
    run(folder, "gcc", *flags, "-DNFAIR=3" if has_claim else "-DSAFETY", "-o", "pan", "pan.c")
    options = ["-a"] if has_claim else []
    if model.file == RETRACT.file:
        options.append("-f")
    report = run(folder, "./pan", "-n", f"-m{depth}", "-w22", *options)
    print(report)

    # The verifier exits with 0 and reports no errors even if a limit has cut its search short.
    assert "Full statespace search" in report, "the search used hashes in place of states"
    assert "max search depth too small" not in report, "the search hit its depth limit"
    assert not re.search("MEMLIM|out of memory", report), "the search hit its memory limit"
    found = re.search(r"^pan:1: (.*) \(at depth \d+\)$", report, re.MULTILINE)
    if not found:
        assert "Search not completed" not in report
        assert re.search(r"errors: 0$", report, re.MULTILINE)
        return None
    violation = " ".join(found[1].split())
    if violation == "acceptance cycle":
        violation += " against " + re.search(r"never claim\s+\+ \((\w+)\)", report)[1]
    return violation


@pytest.mark.parametrize(
    "model",
    [
        PULL,
        ZERO_COPY,
        SNAPSHOTS,
        PULL + "SLOTS=1",
        PULL + "NAMES_A_VERSION",
        RESTART,
        RESTART + "ZERO_COPY_RANKS=0",
        RESTART + "NAMES_A_VERSION",
        BARE_RESTART,
    ],
    ids=str,
)
def test_a_pull_that_succeeds_holds_one_version_of_one_run(model, tmp_path):
    assert search(model, tmp_path, optimize=True) is None


@pytest.mark.parametrize(
    "model", [PULL, ZERO_COPY, SNAPSHOTS, PULL + "NAMES_A_VERSION", RESTART], ids=str
)
def test_a_pull_ends_once_the_trainers_stop_at_a_common_version(model, tmp_path):
    assert search(model + "LIVENESS", tmp_path, optimize=True) is None


def test_retract_ends_although_readers_freeze(tmp_path):
    assert search(RETRACT + "READERS_FREEZE", tmp_path) is None


@pytest.mark.parametrize("model", [RETRACT, ZERO_COPY + "LIVENESS"], ids=str)
def test_no_lease_has_to_expire_while_readers_run(model, tmp_path):
    assert search(model + "NO_EXPIRY", tmp_path) is None


@pytest.mark.parametrize(
    "model",
    [
        PULL + "WITNESS=true",
        ZERO_COPY + "WITNESS=true",
        SNAPSHOTS + "WITNESS=WHILE_TRAINERS_RUN_ON",
        PULL + "NAMES_A_VERSION WITNESS=true",
        RESTART + "WITNESS=AFTER_A_LATE_START",
        RESTART + "WITNESS=AFTER_A_RESTART",
        BARE_RESTART + "WITNESS=AFTER_A_RESTART",
    ],
    ids=str,
)
def test_a_pull_can_succeed(model, tmp_path):
    assert search(model, tmp_path) == WITNESS


@pytest.mark.parametrize(
    ("model", "rules", "violation"),
    [
        (PULL, "NO_CONFIRMATION", WRONG_SHARD),
        (PULL, "NO_CONFIRM_AFTER_DATA", WRONG_SHARD),
        (PULL, "NO_WAIT_IN_RETRACT", WRONG_SHARD),
        (PULL, "NO_REVOCATION_ON_REUSE", WRONG_SHARD),
        (PULL, "NO_LEASE_CHECK NO_REVOCATION_MESSAGE", WRONG_SHARD),
        (PULL, "NO_AGREEMENT", TWO_VERSIONS),
        (PULL, "NO_TICKETS", TWO_VERSIONS),
        (RESTART, "NO_RESTART_RULE", TWO_RUNS),
        (RESTART, "NO_RESTART_COUNTS", TWO_RUNS),
        (BARE_RESTART, "NO_FIRST_VERSION_CHECK", TWO_RUNS),
        (BARE_RESTART, "NO_FIRST_SERVED_CHECK", TWO_RUNS),
        (BARE_RESTART, "NO_SURVIVOR_CHECK", TWO_RUNS),
        (PULL + "LIVENESS", "NO_RISING_TARGET", PULL_NEVER_ENDS),
        (PULL + "LIVENESS", "NO_ANSWER_ON_PUBLISH", PULL_NEVER_ENDS),
        (PULL + "LIVENESS", "NO_REVOCATION_MESSAGE", PULL_NEVER_ENDS),
        (RETRACT + "READERS_FREEZE", "NO_EXPIRY", RETRACT_NEVER_ENDS),
        # Readers whose leases overlap would then hold every retract until `max_hold`.
        (RETRACT + "NO_EXPIRY", "NO_REFUSAL_IN_RETRACT", RETRACT_NEVER_ENDS),
    ],
    ids=str,
)
def test_taking_out_a_rule_breaks_the_protocol(model, rules, violation, tmp_path):
    assert search(model + rules, tmp_path) == violation


@pytest.mark.parametrize(
    "model",
    [
        # The revocation arrives before the confirmation, so either of these two is enough.
        PULL + "NO_LEASE_CHECK",
        PULL + "NO_REVOCATION_MESSAGE",
        # Retract waits for a late lease as for any other, and `max_hold` ends it.
        PULL + "NO_REFUSAL_IN_RETRACT",
        RETRACT + "READERS_FREEZE NO_REFUSAL_IN_RETRACT",
    ],
    ids=str,
)
def test_other_rules_make_up_for_this_one(model, tmp_path):
    assert search(model, tmp_path) is None


@pytest.mark.parametrize(
    "model",
    [RESTART + "RESTART_BEFORE_A_LATE_PUBLISH", BARE_RESTART + "CHECKS_EVERY_RESTART"],
    ids=str,
)
def test_the_restart_rule_depends_on_its_assumptions(model, tmp_path):
    assert search(model, tmp_path) == TWO_RUNS


@pytest.mark.parametrize(
    ("limit", "complaint"),
    [
        ({"depth": 20}, "depth limit"),
        ({"megabytes": 40}, "memory limit"),
        ({"storage": ["-DBITSTATE"]}, "hashes in place of states"),
    ],
)
def test_a_search_that_is_not_exhaustive_fails(limit, complaint, tmp_path):
    with pytest.raises(AssertionError, match=f"^the search .*{complaint}"):
        search(PULL, tmp_path, **limit)
