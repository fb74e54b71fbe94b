"""What pip makes of the project, run from another folder in an environment of its own."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from harness import ROOT
from models import llama_tensors, save_model

pytestmark = pytest.mark.cluster

# With the folders and flags of ./dev's build, so that ccache has most of it.
AS_DEV_BUILDS = [
    "--config-settings=build-dir=build",
    "--config-settings=cmake.define.SHARDWIRE_WERROR=ON",
]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("CXX", "c++")
    monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", "ccache")
    monkeypatch.setenv("CCACHE_BASEDIR", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    ignored = shutil.ignore_patterns("build", "__pycache__", ".*")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def install(folder, *what):
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    pip = [folder / "env/bin/python", "-m", "pip", "install", "--quiet", *what]
    subprocess.run(pip, check=True)
    shutil.rmtree(folder / "source")
    (package,) = folder.glob("env/lib/*/site-packages/shardwire")
    return package


def run_the_main_job(folder):
    programs, how = folder / "env/bin", {"cwd": folder, "env": {"HOME": folder, "PATH": os.defpath}}
    shutil.copy(ROOT / "tests/python/installed.py", folder)
    subprocess.run([programs / "python", "installed.py"], check=True, **how)
    subprocess.run([programs / "shardwire", "doctor"], check=True, **how)
    model = save_model(folder / "model", llama_tensors())
    job = ["reshard", model, "--from", "fsdp=2", "--to", "tp=2", "--heads", "4,2", "--json"]
    assert json.loads(subprocess.check_output([programs / "shardwire", *job], **how))["verified"]


def test_pip_installs_from_git(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in [["init", "-q"], ["add", "."], ["commit", "-qm", "Everything"]]:
        subprocess.run([*git, *command], check=True)
    package = install(tmp_path, *AS_DEV_BUILDS, f"git+file://{source}")
    assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
    run_the_main_job(tmp_path)


def test_the_wheel_has_caf_and_no_drivers(source, tmp_path):
    subprocess.run([source / "dev", "wheel", *AS_DEV_BUILDS], check=True)
    (wheel,) = source.glob("build/wheel/shardwire-*manylinux*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not [one for one in archive.namelist() if "libibverbs" in one or "libcuda" in one]
    package = install(tmp_path, wheel)
    for program in [package / "bin/shardwire", *package.glob("_core.*.so")]:
        lines = subprocess.check_output(["ldd", program], text=True).splitlines()
        caf = [line for line in lines if "libcaf" in line]
        assert len(caf) == 2 and all(str(tmp_path) in line for line in caf)
        assert not [line for line in lines if "libibverbs" in line or "libcuda" in line]
    run_the_main_job(tmp_path)
