"""What pip makes of the project, run from another folder in an environment of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from harness import ROOT
from huggingface_hub import snapshot_download
from manual import block, shell
from processes import Terminal


def from_dev(command):
    return shell(f'source "{ROOT}/dev" help >/dev/null; ROOT="{ROOT}"; {command}').strip()


@pytest.mark.parametrize("has_compiler", [True, False])
def test_every_missing_package_is_named_in_one_command(tmp_path, has_compiler):
    hidden = [
        f"-DCMAKE_FIND_ROOT_PATH_MODE_{one}=ONLY" for one in ["INCLUDE", "LIBRARY", "PACKAGE"]
    ]
    hidden += [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DSHARDWIRE_PYTHON=ON"]
    env = os.environ | ({} if has_compiler else {"CXX": "/no/such/compiler"})
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", *hidden]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode != 0
    (named,) = re.findall("sudo apt-get install (.*)", result.stderr)
    wanted = {"python3-dev", *from_dev('echo "${BUILD_PACKAGES[@]}"').split()}
    # pip brings the first two, make is for users' own projects, and the rest only speed up ./dev.
    wanted -= {"cmake", "ninja-build", "make", "ccache", "mold", *(["g++"] if has_compiler else [])}
    assert set(named.split()) == wanted


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A copy of the checkout, which pip builds as ./dev does, so that ccache has most of it."""
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("CXX", "c++")
    monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", "ccache")
    monkeypatch.setenv("CCACHE_BASEDIR", str(tmp_path))
    monkeypatch.setenv("CCACHE_DIR", shell("ccache --get-config cache_dir").strip())
    monkeypatch.setenv("SKBUILD_BUILD_DIR", "build")
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", "SHARDWIRE_WERROR=ON")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    ignored = shutil.ignore_patterns("build", "__pycache__", ".*")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def run_the_main_jobs(environment, prefix=()):
    folder, programs = environment.parent, environment / "bin"
    how = {"cwd": folder, "env": {"HOME": folder, "PATH": os.defpath}}
    shutil.copy(ROOT / "tests/python/installed.py", folder)
    subprocess.run([*prefix, programs / "python", "installed.py"], check=True, **how)
    shardwire = [*prefix, programs / "shardwire"]
    subprocess.run([*shardwire, "doctor"], check=True, **how)
    files = ["config.json", "model.safetensors"]
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    job = ["reshard", model, "--from", "fsdp=2", "--to", "tp=3", "--json"]
    assert json.loads(subprocess.check_output([*shardwire, *job], **how))["verified"]


@pytest.mark.cluster
def test_pip_installs_from_a_checkout(source, tmp_path):
    # With these folders in view, pip finds PyTorch and NumPy installed.
    variables = {"HOME": str(tmp_path), "PYTHONPATH": sysconfig.get_path("purelib")}
    install = block("docs/installing.md", "pip install torch")
    shell(f"cd '{source}'\n{install}pip install --ignore-installed cloudpickle", **variables)
    shutil.rmtree(source)
    run_the_main_jobs(tmp_path / "shardwire-env")


@pytest.mark.cluster
def test_pip_installs_from_git(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in [["init", "-q"], ["add", "."], ["commit", "-qm", "Everything"]]:
        subprocess.run([*git, *command], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", f"git+file://{source}"], check=True)
    shutil.rmtree(source)
    (package,) = tmp_path.glob("env/lib/*/site-packages/shardwire")
    assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
    run_the_main_jobs(tmp_path / "env")


@pytest.fixture(scope="module")
def wheels():
    subprocess.run(block("docs/installing.md", "./dev wheel"), shell=True, cwd=ROOT, check=True)
    return sorted(ROOT.glob("build/wheel/*"))


@pytest.mark.cluster
def test_the_wheels_are_for_glibc_2_28_and_carry_no_drivers(wheels):
    tags = [one.stem.split("-", 2)[2] for one in wheels]
    assert tags == ["cp311-cp311-manylinux_2_28_x86_64", "cp312-abi3-manylinux_2_28_x86_64"]
    for wheel in wheels:
        verdict = shell(f"'{ROOT}/build/python-wheel/bin/auditwheel' show '{wheel}'")
        assert int(re.search(r'tag:\s+"manylinux_2_(\d+)', verdict)[1]) <= 28
        with zipfile.ZipFile(wheel) as archive:
            assert not re.findall("libibverbs|libfabric|libcuda", " ".join(archive.namelist()))
            assert b".target sm_70" in archive.read("shardwire/bin/shardwire")


@pytest.mark.cluster
def test_the_wheels_carry_the_licences_of_what_they_bundle(wheels):
    packages = {"libcrypto": "openssl", "libssl": "openssl", "libtinfo": "ncurses"}
    packages |= {"libncurses": "ncurses", "libxml2": "libxml2-16"}
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            names = "\n".join(one.filename for one in archive.infolist() if one.file_size)
        copied = {packages.get(one, one) for one in re.findall(r"\.libs/(\w+)-", names)}
        assert "libhwloc" in copied
        compiled_in = {"actor-framework", "highway", "nanobind", "fmt", "spdlog", "xxhash"}
        assert copied | compiled_in <= set(re.findall("dist-info/licenses/([^/]+)/", names))
        assert "licenses/nanobind/LICENSE" in names


def on_glibc_2_28(folder):
    """The start of a command whose programs load the glibc of the toolchain's sysroot."""
    toolchain = Path(from_dev("echo $TOOLCHAIN"))
    shutil.copytree(toolchain / "x86_64-conda-linux-gnu/sysroot/lib64", folder, symlinks=True)
    for name in "libgcc_s.so.1", "libz.so.1":  # The system's own need a newer glibc.
        shutil.copy(toolchain / "lib" / name, folder)
    script = f'mount --bind /dev/null /etc/ld.so.cache; mount --bind {folder} /lib64; exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh"]


@pytest.mark.cluster
@pytest.mark.parametrize("version", ["3.11", "3.12", "3.14"])
def test_a_wheel_needs_only_the_c_library(wheels, version, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    environment = tmp_path / "env"
    subprocess.run([from_dev(f"find_python {version}"), "-m", "venv", environment], check=True)
    install = block("docs/installing.md", "pip install build/wheel")
    install = install.replace("abi3", "cp311") if version == "3.11" else install
    shell(f"cd '{ROOT}'; . '{environment}/bin/activate'; {install}")
    (package,) = environment.glob("lib/python*/site-packages/shardwire")
    for program in [package / "bin/shardwire", *package.glob("_core.*so")]:
        found = re.findall(r"(\S+)\.so\S* => (.*)", shell(f"ldd '{program}'"))
        outside = {name for name, path in found if not path.startswith(str(environment))}
        assert outside <= {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libz"}
    run_the_main_jobs(environment)
    prefix = on_glibc_2_28(tmp_path / "glibc")
    ask = [environment / "bin/python", "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"]
    assert subprocess.check_output([*prefix, *ask]) == b"glibc 2.28\n"
    run_the_main_jobs(environment, prefix)

    hidden = (
        f"mount -t tmpfs none {from_dev('echo $TOOLCHAIN')}; exec {environment}/bin/shardwire repl"
    )
    prompt = Terminal(
        "env", "TERM=xterm", "unshare", "--map-root-user", "--mount", "sh", "-ec", hidden
    )
    assert "termcap" not in prompt.expect("> ").string
    prompt.type("quit\n")
    assert prompt.process.wait(30) == 0
