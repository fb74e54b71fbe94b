"""Three hosts on one machine: network, host-name and mount namespaces, joined by a bridge.

On alpha its own name resolves to 127.0.1.1, as on Debian. beta has IPv4 and IPv6.
"""

import contextlib
import os
import subprocess
from pathlib import Path

from harness import BIN, wait_until

ADDRESSES = {"head": "10.77.0.1", "alpha": "10.77.0.2", "beta": "10.77.0.3"}
GPUS = [f"0000:{bus}:00.0" for bus in ["17", "31", "b1", "ca"]]


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.holders = {}

    def on(self, host, *command):
        enter = ["nsenter", "-t", self.holders[host], "-n", "-u", "-m", f"--wd={os.getcwd()}"]
        return [*map(str, enter + list(command))]

    def run(self, host, *command, **options):
        command = self.on(host, *command)
        return subprocess.run(command, capture_output=True, text=True, timeout=180, **options)

    def succeed(self, *command, host="head", **options):
        result = self.run(host, *command, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def run_together(self, commands):
        """Each is from `on`. Gives the output of all."""
        processes = [subprocess.Popen(one, stdout=subprocess.PIPE, text=True) for one in commands]
        text = "".join(process.communicate(timeout=180)[0] for process in processes)
        assert [process.returncode for process in processes] == [0] * len(commands)
        return text

    def shell(self, host, script):
        result = self.run(host, "sh", "-ec", script)
        assert result.returncode == 0, result.stderr

    def has_process(self, pid):
        """Whether it runs on one of these hosts, and not in another cluster on the machine."""
        own = {os.readlink(f"/proc/{holder}/ns/net") for holder in self.holders.values()}
        try:
            return os.readlink(f"/proc/{pid}/ns/net") in own
        except OSError:
            return False

    def serve(self, command, log):
        output = self.enter_context((self.folder / f"{log}.log").open("w"))
        # With the token of the test that starts it, a server would end with that test.
        env = {name: value for name, value in os.environ.items() if name != "SHARDWIRE_TOKEN"}
        process = subprocess.Popen(
            command, stdout=output, stderr=output, stdin=subprocess.DEVNULL, env=env
        )
        self.callback(process.wait, 30)
        self.callback(process.terminate)
        return process

    def add_host(self, host):
        pid = self.serve(["unshare", "-n", "-u", "-m", "sleep", "infinity"], host).pid
        wait_until(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
        self.holders[host] = pid
        names = ADDRESSES | ({"alpha": "127.0.1.1"} if host == "alpha" else {})
        lines = [f"{address} {name}" for name, address in names.items()]
        hosts = self.folder / f"hosts-{host}"
        hosts.write_text("\n".join(["127.0.0.1 localhost", "fd77::3 beta", *lines, ""]))
        self.shell(host, f"hostname {host}; mount --bind {hosts} /etc/hosts; ip link set lo up")

    def connect(self):
        for host in ADDRESSES:
            self.add_host(host)
        self.shell("head", "ip link add eth0 type bridge")
        for host in ["alpha", "beta"]:
            pair = f"to-{host} type veth peer name eth0 netns {self.holders[host]}"
            self.shell("head", f"ip link add {pair}; ip link set to-{host} master eth0 up")
        for host, address in ADDRESSES.items():
            self.shell(host, f"ip address add {address}/24 dev eth0; ip link set eth0 up")
        self.shell("head", "ip address add fd77::1/64 dev eth0 nodad")
        self.shell("beta", "ip address add fd77::3/64 dev eth0 nodad")

    def add_gpus(self, host):
        """Makes up what NVIDIA's driver and the kernel show of four GPUs."""
        dev = self.folder / f"dev-{host}"
        script = f"""
            mkdir {dev}; mount -t tmpfs none {dev}; cp -ax /dev/. {dev}
            mount --bind /dev/pts {dev}/pts; mount --bind /dev/shm {dev}/shm
            mount --move {dev} /dev
            mount -t tmpfs none /proc/driver; mount -t tmpfs none /sys/bus/pci/devices"""
        for minor, pci in enumerate(GPUS):
            script += f"""
                mkdir -p /proc/driver/nvidia/gpus/{pci} /sys/bus/pci/devices/{pci}
                echo 'Device Minor: {minor}' >/proc/driver/nvidia/gpus/{pci}/information
                echo 0-15 >/sys/bus/pci/devices/{pci}/local_cpulist
                mknod /dev/nvidia{minor} c 1 3"""
        self.shell(host, script)

    def start_sshd(self):
        """Gives the configuration file for ssh."""
        key = self.folder / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        users = self.folder / "passwd"
        users.write_text(
            f"root::0:0::{self.folder}:/bin/bash\nsshd::999:999::/:/bin/false\n"
            + Path("/etc/passwd").read_text()
        )
        (self.folder / ".bashrc").write_text("printf 'a login script that talks'\n")
        server = self.folder / "sshd_config"
        server.write_text(f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\n")
        client = self.folder / "ssh_config"
        client.write_text(
            f"IdentityFile {key}\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
            "LogLevel error\n"
        )
        for host in ["alpha", "beta"]:
            self.shell(host, f"mount --bind {users} /etc/passwd; mount -t tmpfs none /run")
            self.shell(host, "mkdir /run/sshd")
            sshd = (BIN.parent / "sshd").resolve()
            self.serve(self.on(host, sshd, "-D", "-e", "-f", server), f"sshd-{host}")
            login = ["ssh", "-F", client, host, "true"]
            wait_until(lambda login=login: self.run("head", *login).returncode == 0)
        return client

    def start_slurm(self, tracker="linuxproc", has_gpus=False):
        """Gives the file for SLURM_CONF. With `has_gpus`, jobs get only what they ask for.

        The tracker linuxproc signals every process of a step. pgid signals only its tasks, as the
        usual cgroup does by default.
        """
        folder = self.folder
        node, selection = "CPUs=2", ""
        if has_gpus:
            node = "CPUs=24 Gres=gpu:4"
            selection = "SelectType=select/cons_tres\nSelectTypeParameters=CR_Core\nGresTypes=gpu"
            (folder / "gres.conf").write_text("Name=gpu File=/dev/nvidia[0-3]\n")
            for host in ["alpha", "beta"]:
                self.add_gpus(host)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ["key", "pid", "seed"]]
        self.serve(["munged", "-F", "-f", f"--socket={folder}/munge", *files], "munged")
        wait_until((folder / "munge").exists)
        settings = folder / "slurm.conf"
        settings.write_text(f"""
ClusterName=test
SlurmctldHost=head({ADDRESSES["head"]})
SlurmUser=root
AuthInfo=socket={folder}/munge
ProctrackType=proctrack/{tracker}
{selection}
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SlurmdParameters=config_overrides
StateSaveLocation={folder}/slurm-state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
NodeName=alpha NodeAddr={ADDRESSES["alpha"]} {node}
NodeName=beta NodeAddr={ADDRESSES["beta"]} {node}
PartitionName=all Nodes=ALL Default=YES
PartitionName=gpu Nodes=ALL
""")
        env = ["env", f"SLURM_CONF={settings}"]
        self.serve(self.on("head", *env, "slurmctld", "-D"), "slurmctld")
        for host in ["alpha", "beta"]:
            self.serve(self.on(host, *env, "slurmd", "-D", "-N", host), f"slurmd-{host}")
        idle = [*env, "sinfo", "-h", "-o", "%D %t"]
        wait_until(lambda: self.run("head", *idle).stdout == "2 idle\n", seconds=60)
        return settings
