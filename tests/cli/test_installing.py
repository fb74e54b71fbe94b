"""Projects of other people, built against this one."""

import json
import os
import shutil
import subprocess

import pytest
from harness import BIN, ROOT
from manual import block


def succeed(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=1500, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after installing, so that nothing in it can rely on where it was."""
    folder = tmp_path_factory.mktemp("prefix")
    succeed("cmake", "--install", BIN.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "a prefix")


def configure(example, folder, *options):
    source = shutil.copytree(ROOT / "examples", folder / "examples") / example
    succeed("cmake", "-S", source, "-B", folder / "build", "-G", "Ninja", *options)
    return folder / "build"


def test_the_program_and_its_layouts_are_installed(prefix, llama):
    assert sorted(one.name for one in prefix.iterdir()) == ["bin", "include", "lib", "share"]
    assert (prefix / "share/shardwire/config/layouts/vllm-llama.json").exists()
    report = succeed(prefix / "bin/shardwire", "reshard", llama, "--to", "tp=3", "--json")
    assert json.loads(report)["verified"] is True
    for file in prefix.rglob("*.cmake"):
        assert str(ROOT) not in file.read_text()


def test_only_public_headers_are_installed_and_the_released_ones_compile(prefix, tmp_path):
    assert not list((prefix / "include").rglob("lease_server.hpp"))
    assert not list((prefix / "include").rglob("engine_core.hpp"))
    released = """
        runtime/shardwire runtime/process_group actors/store actors/table_set tensor/error
        tensor/local_tensors tensor/planner transport/backend transport/backend_registry
        transport/buffer_table transport/memory/scanner transport/net/control_connection
        transport/tcp/frame services/messages"""
    source = tmp_path / "all.cpp"
    source.write_text("".join(f'#include "shardwire/{one}.hpp"\n' for one in released.split()))
    flags = "-std=c++20", "-fsyntax-only", "-DSHARDWIRE_FIRST_TYPE_ID=3000"
    succeed("c++", *flags, "-I", prefix / "include", source)


@pytest.mark.cluster  # The tutorial builds such an application too.
def test_a_caf_application_builds_against_the_installed_copy(prefix, tmp_path):
    build = configure("own_application", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    succeed("ninja", "-C", build)
    assert succeed(build / "pass_a_handle") == "read 2 3 6 7 over shm\n"


@pytest.mark.cluster
def test_a_caf_application_builds_with_add_subdirectory(tmp_path):
    cached = ["-DCMAKE_CXX_COMPILER_LAUNCHER=ccache", f"-DSHARDWIRE_CHECKOUT={ROOT}"]
    build = configure("own_application", tmp_path, *cached)
    succeed("ninja", "-C", build, "-j2")
    assert succeed(build / "pass_a_handle") == "read 2 3 6 7 over shm\n"


@pytest.mark.cluster
def test_a_back_end_from_outside_passes_the_conformance_suite(prefix, tmp_path):
    build = configure("own_backend", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    succeed("ninja", "-C", build, "-j2")
    report = succeed("ctest", "--test-dir", build, "--verbose")
    assert "OK ] outside/remote_conformance.a_dead_owner_fails_only_its_own_transfers" in report


def build_project(folder, lines, prefix):
    start = "cmake_minimum_required(VERSION 3.25)\nproject(mine LANGUAGES CXX)\n"
    (folder / "CMakeLists.txt").write_text(start + lines)
    succeed("cmake", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=folder)
    succeed("ninja", "-C", folder / "build", "-j2")
    return folder / "build"


@pytest.mark.cluster
def test_the_manual_installs_and_links_a_program(tmp_path):
    install = block("docs/installing.md", "cmake --install")
    succeed("sh", "-ec", install, cwd=ROOT, env=os.environ | {"HOME": str(tmp_path)})
    lines = f"""find_package(shardwire 0.1 REQUIRED)
        add_executable(my_program "{ROOT}/examples/pass_a_handle.cpp")
        target_link_libraries(my_program PRIVATE shardwire::shardwire)"""
    build = build_project(tmp_path, lines, tmp_path / ".local")
    assert succeed(build / "my_program") == "read 2 3 6 7 over shm\n"


@pytest.mark.cluster
def test_the_manual_runs_the_conformance_suite_on_a_back_end(prefix, tmp_path):
    source = (ROOT / "examples/own_backend/messages_backend.cpp").read_text()
    (tmp_path / "my_backend.cpp").write_text(source.replace('"messages"', '"my_name"'))
    build = build_project(tmp_path, block("docs/how-to/cpp.md", "find_package"), prefix)
    report = succeed("ctest", "--test-dir", build, "--verbose")
    assert "OK ] outside/remote_conformance.a_dead_owner_fails_only_its_own_transfers" in report


@pytest.mark.parametrize(
    "file, header",
    [
        ("tensor/a.cpp", '"shardwire/net/peer.hpp"'),
        ("tensor/a.hpp", '"../actors/store.hpp"'),
        ("net/link/a.cpp", "<caf/all.hpp>"),
        ("runtime/a.cpp", '"shardwire/cli/console.hpp"'),
        ("services/a.cpp", '"shardwire/transport/cuda/memory.hpp"'),
    ],
)
def test_the_check_of_layers_notices_a_wrong_direction(tmp_path, file, header):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"#include <vector>\n#include {header}\n")
    command = [ROOT / "scripts/check-layers", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith(f"{file} includes {header[1:-1]}; ")


def test_the_check_of_layers_notices_an_import_circle(tmp_path):
    (package := tmp_path / "python/package").mkdir(parents=True)
    (package / "a.py").write_text("from . import b\n")
    (package / "b.py").write_text("def later():\n    from .a import b\n")
    command = [ROOT / "scripts/check-layers", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "a.py imports python/package/b.py" in result.stderr
