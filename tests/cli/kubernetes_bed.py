"""A real Kubernetes cluster of one node, in namespaces and control groups of its own.

It has no way out of the machine, so it fetches no image. It has no kube-proxy either, and so only
headless Services work.
"""

import contextlib
import hashlib
import io
import json
import os
import secrets
import subprocess
import tarfile
import time
from pathlib import Path

from harness import BIN, wait_until

PROGRAMS = (BIN.parent / "kubernetes").resolve()
CGROUPS = Path("/sys/fs/cgroup")
ADDRESS = "10.88.0.1"
SANDBOX = "bed.invalid/sandbox:1"


def own_cgroups():
    """This process's folder in each hierarchy of version 1, by that hierarchy's controllers."""
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    return {
        controllers: CGROUPS / controllers / path.lstrip("/")
        for _, controllers, path in entries
        if controllers and not controllers.startswith("name=")
    }


def remove_cgroup(folder):
    def is_removed():
        with contextlib.suppress(OSError):  # Its processes may still be dying.
            for one, _, _ in os.walk(folder, topdown=False):
                os.rmdir(one)
        return not folder.exists()

    wait_until(is_removed, seconds=60)


def archive_of(files):
    made = io.BytesIO()
    with tarfile.open(fileobj=made, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return made.getvalue()


def sandbox_image():
    """Holds each pod's namespaces, in place of the image `pause`."""
    layer = archive_of({"sleep": (PROGRAMS / "debian/bin/busybox").read_bytes()})
    config = {
        "architecture": subprocess.getoutput("dpkg --print-architecture"),
        "os": "linux",
        "config": {"Cmd": ["/sleep", "86400"]},
        "rootfs": {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [SANDBOX], "Layers": ["layer.tar"]}]
    texts = {"config.json": config, "manifest.json": manifest}
    return archive_of({"layer.tar": layer} | {k: json.dumps(v).encode() for k, v in texts.items()})


class Kubernetes(contextlib.ExitStack):
    def __init__(self, folder):
        """The node gets the images whose archives are in the folder."""
        super().__init__()
        self.folder = folder
        paths = [PROGRAMS / one for one in ["conda/bin", "debian/usr/bin", "debian/usr/sbin"]]
        self.env = {
            "PATH": ":".join([*map(str, paths), "/usr/sbin:/usr/bin:/sbin:/bin"]),
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kubeconfig"),
        }

    def run(self, *arguments, **options):
        command = ["nsenter", "-t", self.holder.pid, "-n", "kubectl", *arguments]
        options |= {"capture_output": True, "text": True, "timeout": 300, "env": self.env}
        return subprocess.run([*map(str, command)], **options)

    def kubectl(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def wait_until(self, condition, seconds=300):
        """Looks seldom, since each look starts a large program."""
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert self.holder.poll() is None, f"the node has ended; see the logs in {self.folder}"
            assert time.monotonic() < deadline, self.run("get", "pods,events").stdout
            time.sleep(2)
        return result

    def write_settings(self):
        token = secrets.token_hex(16)
        bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True}
        bridge["ipam"] = {"type": "host-local", "subnet": "10.88.0.0/24"}
        # The API server's certificate does not name 127.0.0.1.
        server = {"server": f"https://{ADDRESS}:6443", "certificate-authority": "pki/apiserver.crt"}
        client = {
            "clusters": [{"name": "bed", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "bed", "context": {"cluster": "bed", "user": "admin"}}],
            "current-context": "bed",
        }
        texts = {
            "cni/bed.conflist": json.dumps(
                {"cniVersion": "1.0.0", "name": "bed", "plugins": [bridge]}
            ),
            "kubeconfig": json.dumps(client),
            "tokens": f"{token},admin,1,system:masters\n",
            "Corefile": ". {\nkubernetes cluster.local {\nkubeconfig kubeconfig bed\n}\n}\n",
            "containerd.toml": f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{SANDBOX}"
restrict_oom_score_adj = true # Root may lack CAP_SYS_RESOURCE.
cni.bin_dir = "{PROGRAMS}/debian/usr/lib/cni"
cni.conf_dir = "{self.folder}/cni"
""",
        }
        (self.folder / "cni").mkdir()
        for name, text in texts.items():
            (self.folder / name).write_text(text)
        (self.folder / "sandbox.tar").write_bytes(sandbox_image())
        key = ["openssl", "genrsa", "-out", self.folder / "accounts.key", "2048"]
        subprocess.run(key, check=True, capture_output=True)

    def make_cgroups(self):
        """The node makes its own under these, which are all removed at its end."""
        made = {}
        for controllers, parent in own_cgroups().items():
            made[controllers] = folder = parent / f"shardwire-test-{os.getpid()}"
            folder.mkdir()
            self.callback(remove_cgroup, folder)
            for name in ["cpuset.cpus", "cpuset.mems"] if "cpuset" in controllers else []:
                (folder / name).write_text((parent / name).read_text())
        return made

    def start(self):
        assert PROGRAMS.exists(), "`./dev test --full` installs the programs of Kubernetes"
        self.write_settings()
        cgroups = self.make_cgroups()

        def enter_cgroups():
            for folder in cgroups.values():
                (folder / "cgroup.procs").write_text("0")

        spaces = ["--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--mount-proc"]
        script = ["bash", Path(__file__).with_name("kubernetes_node.sh"), ADDRESS, *cgroups]
        log = self.enter_context((self.folder / "node.log").open("w"))
        self.holder = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", "unshare", *spaces, "--fork", "--kill-child", *script],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=enter_cgroups,
        )
        self.callback(self.holder.wait)
        self.callback(self.holder.kill)
        self.wait_until((self.folder / "kubelet.log").exists)
        self.wait_until(
            lambda: self.run("get", "serviceaccount/default", "node/bed").returncode == 0
        )

    def offer(self, resources):
        """Has the node claim devices, as their plugins would. Pods get nothing for them."""
        patch = json.dumps({"status": {"capacity": resources}})
        self.kubectl("patch", "node/bed", "--subresource=status", "--type=merge", "-p", patch)
