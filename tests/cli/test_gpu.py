"""The commands on GPUs: on the driver's double, and on a real driver if there is one."""

import fcntl
import json
import os
import shutil
import subprocess

import pytest
from harness import BIN, ROOT, reshard, run, run_json
from models import assert_same_shards, load, save_model

DOUBLE = BIN.parent / "tests" / "fake_cuda"


@pytest.fixture
def double(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(DOUBLE))


@pytest.fixture(params=["double", "real"])
def driver(request):
    if request.param == "double":
        request.getfixturevalue("double")
    elif problem := run_json("doctor")["gpus"].get("problem"):
        pytest.skip(problem)


@pytest.mark.parametrize("transport, route", [("auto", "ipc"), ("tcp", "staging")])
def test_shards_equal_those_made_on_the_host(driver, llama, tmp_path, transport, route):
    tensors = {key: one for file in llama.glob("*.safetensors") for key, one in load(file).items()}
    for one in tensors["extra.float32"], tensors["extra.float64"]:  # These would be refused.
        one[one.isfinite() & one.half().isinf()] = 0
    model = save_model(tmp_path / "model", tensors, json.loads((llama / "config.json").read_text()))
    layouts = [model, "fsdp=2", "dp=2,tp=3", "--dtype", "fp16", "--out"]
    reshard(*layouts, tmp_path / "host")
    flags = ["--device", "cuda", "--repeat", 2]
    report = reshard(*layouts, tmp_path / "gpu", *flags, transport=transport)
    assert_same_shards(tmp_path / "gpu", tmp_path / "host")
    assert report["verified"] is True and list(report["gpu_bytes_by_route"]) == [route]


def test_soft_roce_carries_staged_memory(double, llama):
    report = reshard(llama, "fsdp=2", "fsdp=3", "--device", "cuda", transport="verbs")
    assert report["verified"] is True and list(report["bytes_by_transport"]) == ["verbs"]
    assert list(report["gpu_bytes_by_route"]) == ["staging"]


def test_with_no_gpu_the_error_says_so(llama):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    for command in [["reshard", llama, "--to", "dp=2", "--device", "cuda"], ["bench", "gpu"]]:
        result = run(*command, env=env)
        assert result.returncode == 2 and ("NVIDIA" in result.stderr or "CUDA" in result.stderr)
    assert "GPUs\n  none: " in run("doctor", env=env).stdout


def test_doctor_names_each_route_and_its_reason(double, monkeypatch):
    first, _ = run_json("doctor")["gpus"]["devices"]
    assert (first["pci"], first["on_this_host"]["route"]) == ("ffff:f0:00.0", "ipc")
    monkeypatch.setenv("FAKE_CUDA", "no_ipc")
    text = run("doctor", in_vm=True).stdout
    assert "on this host  staging  CUDA cannot export" in text
    assert "across hosts  staging  a test transfer succeeded; no dma-buf: rxe0:1" in text


def test_the_benchmarks_run(driver):
    report = run_json("bench", "gpu")
    routes = [report[key]["route"] for key in ["gpu_to_gpu", "gpu_to_host", "host_to_gpu"]]
    assert routes == ["ipc", "staging", "staging"]
    report = run_json("bench", "reshard", "--device", "cuda", "--layers", 1, "--repeat", 1)
    assert report["verified"] is True and len(report["cuda_memcpy"]["seconds"]) == 1


@pytest.mark.cluster
def test_the_bundle_needs_only_a_shell_and_a_driver(tmp_path):
    with open(ROOT / "build/gpu-bundle.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another run from this checkout makes the same folder.
        subprocess.run([ROOT / "dev", "gpu-bundle"], check=True)
        shutil.copytree(ROOT / "build/gpu-bundle", tmp_path / "bundle")
    for folder in ["bin", "dev", "driver", "proc", "tmp"]:
        (tmp_path / folder).mkdir()
    shutil.copy(DOUBLE / "libcuda.so.1", tmp_path / "driver")
    for name in ["sh", "cat", "dirname"]:
        shutil.copy(shutil.which("busybox"), tmp_path / "bin" / name)
    script = """ip link set lo up; mount --rbind /dev dev; mount --rbind /proc proc
        exec env -i PATH=/bin LD_LIBRARY_PATH=/driver $(which chroot) . /bundle/run --layers 1"""
    command = ["unshare", "-m", "-n", "sh", "-ec", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert result.stdout.endswith("Everything passed.\n"), result.stdout + result.stderr
    assert result.stdout.count("[  PASSED  ]") == 2
