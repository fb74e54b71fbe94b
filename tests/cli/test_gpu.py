"""The commands on GPUs: on the driver's double, and on a real driver if there is one."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys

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


@pytest.mark.parametrize("queues, warns", [("1", True), ("8", False), ("", False)])
def test_doctor_warns_of_few_hardware_queues(double, monkeypatch, queues, warns):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", queues)
    assert ("warning: CUDA_DEVICE_MAX_CONNECTIONS is 1, so" in run("doctor").stdout) == warns
    assert ("warning" in run_json("doctor")["gpus"]) == warns


def test_the_benchmarks_run(driver):
    report = run_json("bench", "gpu")
    routes = [report[key]["route"] for key in ["gpu_to_gpu", "gpu_to_host", "host_to_gpu"]]
    assert routes == ["ipc", "staging", "staging"]
    report = run_json("bench", "reshard", "--device", "cuda", "--layers", 1, "--repeat", 1)
    assert report["verified"] is True and len(report["cuda_memcpy"]["seconds"]) == 1


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Runs a step of a copy of the bundle, with no network."""
    folder = tmp_path_factory.mktemp("gpu") / "bundle"
    with open(ROOT / "build/gpu-bundle.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another run from this checkout makes the same folder.
        subprocess.run([ROOT / "dev", "gpu-bundle"], check=True)
        shutil.copytree(ROOT / "build/gpu-bundle", folder)

    def run_step(*arguments, **variables):
        command = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
        env = {key: value for key, value in os.environ.items() if not key.startswith("SHARDWIRE")}
        env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env["PATH"]])
        return subprocess.run(
            [*command, folder / "run", *arguments],
            env=env | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )

    run_step.folder = folder
    return run_step


@pytest.mark.cluster
def test_the_bundle_configures_with_its_own_libraries(bundle):
    build = bundle.folder / "configured"
    result = bundle("configure", SHARDWIRE_TEST_BUILD=str(build))
    assert result.stdout.endswith("Everything passed.\n"), result.stdout
    found = re.findall(r"^(\w+):(?:FILE)?PATH=(/.*)", (build / "CMakeCache.txt").read_text(), re.M)
    # CMake's own entries are for tools, and the others here are for parts that may be left out.
    outside = re.compile(r"_?CMAKE_|Python_|PKG_CONFIG_|pkgcfg_|SHARDWIRE_NVCC|LIBFABRIC_")
    own = {name: path for name, path in found if not outside.match(name)}
    assert {"CAF_CORE_LIBRARY", "Boost_INCLUDE_DIR", "nanobind_DIR"} <= own.keys()
    for name, path in own.items():
        assert os.path.realpath(path, strict=True).startswith(str(bundle.folder)), name


@pytest.mark.cluster
def test_the_bundles_steps_run_on_the_double_and_fail_where_that_is_not_enough(bundle):
    built = {"SHARDWIRE_TEST_BUILD": str(BIN.parent), "LD_LIBRARY_PATH": str(DOUBLE)}
    cases = "gpu.every_pair*:*reads_and_writes*gpu*"
    result = bundle("suites", cases, **built)
    assert result.stdout.endswith("Everything passed.\n"), result.stdout
    assert "passed gpu.every_pair" in result.stdout
    assert re.search(r"PASSED  \] [1-9]", result.stdout)

    result = bundle("suites", cases, **built, FAKE_CUDA="no_ipc")
    assert result.returncode == 1 and "This failed: gpu_test" in result.stdout

    # PyTorch cannot run on the double, and that must not pass for a result.
    built["CUDA_VISIBLE_DEVICES"] = ""
    result = bundle("pytorch", "-x", **built)
    assert result.stdout.endswith("This failed: test_cuda\nThis failed: test_cuda_driver\n")
    assert len(re.findall(r"collected [1-9]\d* items\n", result.stdout)) == 2

    result = bundle("bench", "--layers", "1", "--cases", "reference", **built)
    targets = re.findall(r"\d\.\d\dx  (0\.\d\d)x (?:met|MISSED)", result.stdout)
    assert targets == ["0.85", "0.90", "0.90", "0.85"], result.stdout
    assert result.returncode == 1 and "not measured: PyTorch sees no GPU" in result.stdout
