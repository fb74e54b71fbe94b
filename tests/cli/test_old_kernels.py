"""Linux 4.18, which RHEL 8 has, lacks pidfd_open and close_range."""

import ctypes
import errno
import json
import os
import struct
import sys

import pytest
from harness import run

pytestmark = pytest.mark.usefixtures("own_meshes")


def refuse_newer_calls():
    """Makes every system call from number 424 on, which came with Linux 5.1, fail as unknown."""
    load_number, jump_if_at_least, answer = 0x20, 0x35, 0x06
    steps = [(load_number, 0, 0, 0), (jump_if_at_least, 0, 1, 424)]
    steps += [(answer, 0, 0, 0x50000 | errno.ENOSYS), (answer, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in steps))
    prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, [1, 0, 0, 0])) == 0
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert prctl(set_seccomp, ctypes.c_ulong(2), program) == 0


def test_a_model_is_resharded(llama):
    job = ["reshard", llama, "--from", "fsdp=2", "--to", "tp=3", "--json"]
    result = run(*job, preexec_fn=refuse_newer_calls)
    assert result.returncode == 0, result.stderr
    assert list(json.loads(result.stdout)["bytes_by_transport"]) == ["shm"]


def test_a_rank_inherits_no_descriptor_of_the_launchers():
    with open(os.devnull) as file:
        show = f"import os; print(os.path.exists('/proc/self/fd/{os.dup2(file.fileno(), 200)}'))"
        launch = ["launch", "--mesh", "n=1", "--", sys.executable, "-c", show]
        result = run(*launch, preexec_fn=refuse_newer_calls, pass_fds=[200])
        os.close(200)
    assert (result.returncode, result.stdout) == (0, "[0] False\n"), result.stderr
