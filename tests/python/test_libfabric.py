"""Loading libfabric, and choosing its provider."""

import pytest
from scripts import run_script

SYNC = """
class Trainer(sw.Actor):
    @sw.endpoint
    def source(self):
        self.publisher = sw.Publisher({"w": np.arange(1 << 20)}, snapshot=True)
        self.publisher.publish(1)
        return self.publisher.handle

with sw.spawn_procs({"n": 1}) as procs:
    source = procs.spawn("trainer", Trainer).source.call_one().get()
    live = {"w": np.zeros(1 << 20, np.int64)}
    with sw.Subscriber([source], live) as subscriber:
        subscriber.pull().get()
        assert (live["w"] == np.arange(1 << 20)).all()
        print(*subscriber.last_pull["bytes_by_transport"])
"""


@pytest.mark.parametrize("provider", ["tcp", "shm"])
def test_weights_are_pulled_on_a_provider_that_wakes_the_loop_and_on_one_that_is_polled(provider):
    assert run_script(SYNC, SHARDWIRE_TRANSPORT="libfabric", FI_PROVIDER=provider) == "libfabric\n"


def test_a_provider_that_is_not_there_is_named():
    script = """
        try:
            sw.init()
        except sw.Error as error:
            print(error)"""
    said = run_script(script, SHARDWIRE_TRANSPORT="libfabric", FI_PROVIDER="absent")
    assert "FI_PROVIDER=absent" in said


def test_the_process_keeps_its_signals_and_variables():
    script = """
        import subprocess
        from pathlib import Path

        def state():
            status = Path("/proc/self/status").read_text().splitlines()
            caught = int(next(one for one in status if one.startswith("SigCgt")).split()[1], 16)
            return caught % (1 << 31), subprocess.check_output("env")

        before = state()
        sw.init()
        assert "libfabric" in Path("/proc/self/maps").read_text()
        assert state() == before
        """
    run_script(script, SHARDWIRE_TRANSPORT="libfabric", FI_PROVIDER="tcp")
