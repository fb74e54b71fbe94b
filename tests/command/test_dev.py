"""How ./dev installs what is missing, against a real apt that has folders of its own."""

import fcntl
import os
import shutil
import subprocess

import pytest
from harness import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt")

# Only the test's apt knows this package, and as installed, so asking for it changes nothing.
STATUS = "Package: made-up\nStatus: install ok installed\nArchitecture: all\nVersion: 1\n"
SCRIPT = """
    source "$0/dev" help >/dev/null
    as_root() { "$@"; }
    need_packages "$1"
"""


@pytest.fixture
def install(tmp_path):
    for folder in "lists/partial", "archives/partial", "etc/apt.conf.d", "etc/sources.list.d":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "status").write_text(STATUS)
    (tmp_path / "apt.conf").write_text(
        f'Dir::State "{tmp_path}"; Dir::State::status "{tmp_path}/status";\n'
        f'Dir::Cache "{tmp_path}"; Dir::Log "{tmp_path}"; Dir::Etc "{tmp_path}/etc";\n'
    )
    return lambda package: subprocess.Popen(
        ["bash", "-c", SCRIPT, ROOT, package],
        env=os.environ | {"APT_CONFIG": str(tmp_path / "apt.conf")},
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("lock", ["lists/lock", "lock-frontend", "archives/lock"])
def test_another_apt_is_waited_for(install, tmp_path, lock):
    with open(tmp_path / lock, "w") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        dev = install("made-up")
        assert any("waiting for another apt" in line for line in dev.stderr)
    errors = dev.communicate(timeout=60)[1]
    assert dev.returncode == 0, errors


def test_any_other_failure_of_apt_is_passed_on(install):
    dev = install("not-even-made-up")
    errors = dev.communicate(timeout=60)[1]
    assert dev.returncode != 0
    assert "Unable to locate package not-even-made-up" in errors
    assert "waiting" not in errors
