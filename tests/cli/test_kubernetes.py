"""The manifests of config/jobs, on a real Kubernetes node that has no GPU and no NIC."""

import base64
import json
import os
import re
import secrets
import shlex
import sysconfig

import pytest
import yaml
from harness import BIN, ROOT
from kubernetes_bed import Kubernetes, own_cgroups
from manual import block, shell

pytestmark = pytest.mark.cluster
JOBS = ROOT / "config/jobs"


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    assert os.geteuid() == 0, "namespaces and Kubernetes need root"
    if "memory" not in own_cgroups():
        pytest.skip("the bed needs version 1 of control groups")
    folder = tmp_path_factory.mktemp("kubernetes")
    # PyTorch takes 6 GB, so the image has only cloudpickle, and pods mount the rest if need be.
    others = [one for one in os.listdir(sysconfig.get_path("purelib")) if one != "cloudpickle"]
    without = shlex.join(f"--without={one}" for one in others)
    for name in "config", "examples":
        (folder / name).symlink_to(ROOT / name)
    command = block("docs/how-to/kubernetes.md", "make_image.py").strip()
    script = f"cd '{folder}'; {command} {without} --tag shardwire:local; mv image.tar shardwire.tar"
    shell(script, PYTHONPATH=str(BIN.parent / "python"))
    with Kubernetes(folder) as made:
        made.start()
        made.offer({"nvidia.com/gpu": "8", "rdma/hca": "4"})
        secret = ["secret", "generic", "shardwire", "--from-file=token=/dev/stdin"]
        made.kubectl("create", *secret, input=secrets.token_hex(32) + "\n")
        made.kubectl("label", "namespace/default", "pod-security.kubernetes.io/warn=baseline")
        yield made
    (folder / "shardwire.tar").unlink()


def apply(bed, name, change_pod):
    """Checks a manifest as it is shipped, and runs it with requests that this machine can meet."""
    bed.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "-f", JOBS / name)
    objects = list(yaml.safe_load_all((JOBS / name).read_text()))
    for pod in [one["spec"]["template"]["spec"] for one in objects if one["kind"] == "Job"]:
        alone = json.dumps(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": pod}
        )
        tried = bed.kubectl("create", "--dry-run=server", "-o", "json", "-f", "-", input=alone)
        assert json.loads(tried)["status"]["qosClass"] == "Guaranteed"
        pod["containers"][0]["resources"]["requests"] = {"cpu": "100m", "memory": "100Mi"}
        change_pod(pod)
    bed.kubectl("apply", "-f", "-", input=yaml.safe_dump_all(objects))


@pytest.fixture(autouse=True)
def no_pods_left(bed):
    yield
    bed.kubectl("delete", "jobs,services", "--all", "--cascade=foreground", "--wait=false")


def pods_of(bed, job):
    return bed.get("pods", "-l", f"job-name={job}")["items"]


def test_the_manuals_commands_start_both_jobs(bed):
    bed.kubectl("delete", "secret", "shardwire")
    inside = ["nsenter", "-t", str(bed.holder.pid), "-n", f"--wd={ROOT}"]
    shell(block("docs/how-to/kubernetes.md", "kubectl apply"), inside, **bed.env)
    assert {one["metadata"]["name"] for one in bed.get("jobs")["items"]} == {"trainer", "generator"}
    assert len(base64.b64decode(bed.get("secret/shardwire")["data"]["token"]).strip()) == 64
    bed.kubectl("delete", "jobs,services", "--all", "--cascade=foreground")


def test_a_mesh_of_pods_transfers_and_ends_at_sigterm(bed):
    def name_the_mesh(pod):
        pod["containers"][0]["env"].append({"name": "SHARDWIRE_MESH_NAME", "value": "job"})

    apply(bed, "kubernetes.yaml", name_the_mesh)
    pods = bed.wait_until(lambda: len(found := pods_of(bed, "mesh")) == 4 and found)
    first = min(pod["metadata"]["name"] for pod in pods)
    command = ["exec", "-i", first, "--", "shardwire"]
    bed.wait_until(lambda: "4 running" in bed.run(*command, "ps", input="").stdout)
    script = "tensor w f32 100\ncall tensors.sum $w[3]"
    assert "0-3: 4950.0" in bed.kubectl(*command, "repl", "job", input=script)
    # The finalizer keeps the pod's last state to be read.
    hold = json.dumps({"metadata": {"finalizers": ["bed.invalid/hold"]}})
    bed.kubectl("patch", "pod", first, "-p", hold)
    bed.kubectl("delete", "pod", first, "--wait=false")
    ended = bed.wait_until(
        lambda: bed.get("pod", first)["status"]["containerStatuses"][0]["state"].get("terminated")
    )
    assert ended["exitCode"] == 128 + 15, "it was not left for SIGKILL"


def pulls_in(log):
    """Checks each shard that a generator reports. Gives their versions and paths, by column."""
    found = {}
    for version, path, *numbers in re.findall(
        r"version (\d+) by (\S+): columns (\d+):(\d+) sum to (\d+)", log
    ):
        start, stop, total = map(int, numbers)
        cells = (row * 512 + column for row in range(1024) for column in range(start, stop))
        assert total == sum(cell + int(version) for cell in cells)
        found.setdefault(start, []).append((int(version), path))
    return found


def test_a_generator_pod_is_deleted_comes_back_and_pulls(bed):
    def mount_packages(pod):
        pod["volumes"].append({"name": "all", "hostPath": {"path": sysconfig.get_path("purelib")}})
        mount = {"name": "all", "mountPath": "/opt/site-packages", "readOnly": True}
        pod["containers"][0]["volumeMounts"].append(mount)

    def pulling_generator(other_than=None):
        for pod in pods_of(bed, "generator"):
            name = pod["metadata"]["name"]
            pulls = pulls_in(bed.run("logs", name).stdout) if name != other_than else {}
            if len(pulls.get(0, [])) >= 2 and len(pulls.get(256, [])) >= 2:
                return name, pulls[0] + pulls[256]
        assert "failed" not in bed.get("job/trainer")["status"], bed.run("logs", "job/trainer")

    apply(bed, "kubernetes-weight-sync.yaml", mount_packages)
    first, before = bed.wait_until(pulling_generator)
    assert {path for _, path in before} == {"tcp"}
    trainers = pods_of(bed, "trainer")
    for pod in trainers + pods_of(bed, "generator"):
        requests = pod["spec"]["containers"][0]["resources"]["requests"]
        assert (requests["nvidia.com/gpu"], requests["rdma/hca"]) == ("2", "1")

    bed.kubectl("delete", "pod", first)
    _, after = bed.wait_until(lambda: pulling_generator(other_than=first))
    assert min(after) > max(before)

    # Beside two of the trainer's ranks, with no relay, a reader has their half by shared memory.
    bed.kubectl("delete", "job/generator", "--cascade=foreground")
    reader = ["python", "separate_jobs.py", "--steps=1", "generator", "trainer-0.trainer:29500"]
    alone = "import os, sys; os.execvpe('python', sys.argv[1:], os.environ | {})"
    alone = alone.format({"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"})
    log = bed.kubectl("exec", trainers[0]["metadata"]["name"], "--", "python", "-c", alone, *reader)
    assert [path for _, path in pulls_in(log)[0]] == ["shm+tcp"]
