"""Network namespaces on one bridge. Each is a host whose link has a limited rate both ways."""

import ctypes
import json
import os
import subprocess

CLONE_NEWNET = 0x40000000


def run(command: str, *wrapper: str) -> str:
    found = subprocess.run([*wrapper, *command.split()], check=True, stdout=subprocess.PIPE)
    return found.stdout.decode()


class Host:
    def __init__(self, number: int, megabits: float) -> None:
        self.address = f"10.79.0.{number + 1}"
        self._port = f"to{number}"
        # It keeps the namespace until its input ends.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout is not None
        self._holder.stdout.readline()
        self._namespace = f"/proc/{self._holder.pid}/ns/net"
        far_end = f"peer name eth0 netns {self._holder.pid}"
        run(f"ip link add {self._port} up master switch type veth {far_end}")
        for command in (f"address add {self.address}/24 dev eth0", "link set eth0 up"):
            self._run_inside(f"ip {command}")
        self._run_inside("ip link set lo up")
        self.limit(megabits)

    def _run_inside(self, command: str) -> None:
        run(command, "nsenter", f"--net={self._namespace}")

    def limit(self, megabits: float) -> None:
        bucket = f"root tbf rate {megabits}mbit burst 128kb latency 50ms"
        run(f"tc qdisc replace dev {self._port} {bucket}")
        self._run_inside(f"tc qdisc replace dev eth0 {bucket}")

    def enter(self) -> None:
        """Moves the calling process to this host."""
        with open(self._namespace) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot enter the host's namespace")
        os.environ["SHARDWIRE_LISTEN"] = self.address

    def traffic(self) -> tuple[int, int]:
        """The bytes that it has sent and received, with all headers."""
        (link,) = json.loads(run(f"ip -json -stats link show {self._port}"))
        return link["stats64"]["rx"]["bytes"], link["stats64"]["tx"]["bytes"]


def make_hosts(count: int, megabits: float) -> list[Host]:
    """The caller must have a network namespace of its own."""
    run("ip link add switch up type bridge")
    return [Host(number, megabits) for number in range(count)]
