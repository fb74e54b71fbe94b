"""What ./dev does when apt is busy or a VM does not boot."""

import fcntl
import os
import shutil
import subprocess

import pytest
from harness import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("apt-get"), reason="needs Debian")

# Only the test's apt knows this package, and as installed, so asking for it changes nothing.
STATUS = "Package: made-up\nStatus: install ok installed\nArchitecture: all\nVersion: 1\n"
INSTALL = """
    source "$0/dev" help >/dev/null
    as_root() { "$@"; }
    need_packages "$1"
"""
# The real QEMU, whose CPUs never start (-S) on each of its first few calls.
STALLING_QEMU = """#!/bin/sh
for call in $(seq {stalls}); do
  mkdir "$0.$call" 2>/dev/null && exec {qemu} "$@" -S
done
exec {qemu} "$@"
"""


@pytest.fixture
def install(tmp_path):
    """Through the real apt, in folders of its own."""
    for folder in "lists/partial", "archives/partial", "etc/apt.conf.d", "etc/sources.list.d":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "status").write_text(STATUS)
    (tmp_path / "apt.conf").write_text(
        f'Dir::State "{tmp_path}"; Dir::State::status "{tmp_path}/status";\n'
        f'Dir::Cache "{tmp_path}"; Dir::Log "{tmp_path}"; Dir::Etc "{tmp_path}/etc";\n'
    )
    return lambda package: subprocess.Popen(
        ["bash", "-c", INSTALL, ROOT, package],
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


def echo_in_stalling_vm(folder, function, stalls, boot_seconds):
    source = 'source "$0/dev" help >/dev/null;'
    subprocess.run(["bash", "-c", f"{source} need_vm_image", ROOT], check=True)
    qemu = folder / "qemu-system-x86_64"
    qemu.write_text(STALLING_QEMU.format(stalls=stalls, qemu=shutil.which(qemu.name)))
    qemu.chmod(0o755)
    return subprocess.run(
        ["bash", "-c", f"{source} VM_BOOT_SECONDS=({boot_seconds}); {function} echo ran", ROOT],
        env=os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=400,
    )


@pytest.mark.parametrize(
    ("function", "guests"),
    [("run_in_vm", 1), pytest.param("run_in_vm_pair", 2, marks=pytest.mark.cluster)],
)
def test_a_vm_that_stalls_while_booting_is_booted_again(tmp_path, function, guests):
    result = echo_in_stalling_vm(tmp_path, function, stalls=1, boot_seconds="1 120 240")
    assert result.returncode == 0, result.stderr
    assert result.stdout == "ran\n" * guests
    assert "did not boot within 1 s" in result.stderr


def test_a_vm_that_never_boots_is_given_up(tmp_path):
    result = echo_in_stalling_vm(tmp_path, "run_in_vm", stalls=2, boot_seconds="1 1")
    assert result.returncode != 0
    assert result.stdout == ""
    assert "the VM does not boot" in result.stderr
