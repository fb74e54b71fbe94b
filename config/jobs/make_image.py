"""Builds a container image from the current Python environment, including Shardwire.

    python make_image.py image.tar --tag REGISTRY/shardwire:1 examples/separate_jobs.py

It needs no container engine and no base image. The result is an archive for `docker load`,
`podman load`, `skopeo copy docker-archive:...` or `ctr images import`. The image has `python` and
`shardwire` in PATH, the given files in /app, and the libraries that these need. It has no shell.
"""

import argparse
import hashlib
import importlib.util
import io
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

PACKAGES = Path("/opt/site-packages")
OWN_PACKAGE = Path("/opt/shardwire")
USER = 1000
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# These libraries are loaded at run time, so `ldd` does not find them. The parts of glibc among them
# are for the GPU driver, which NVIDIA's container runtime adds.
LOADED_LIBRARIES = r"lib(ibverbs|fabric|dl|pthread|rt|util|nss_dns|nss_files|resolv)\.so\.\d+"


def files_under(source: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    """Yields each file's path in the image and its path on this host. It follows links."""
    if source.is_dir():
        for child in source.iterdir():
            yield from files_under(child, target / child.name)
    elif source.is_file():
        yield target, source


def system_files() -> Iterator[Path]:
    listing = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    for library in map(Path, re.findall(r"=> (/\S+)", listing)):
        if re.fullmatch(LOADED_LIBRARIES, library.name):
            yield library
        if library.name == "libibverbs.so.1":
            yield from library.resolve().parent.glob("libibverbs/*.so")
    yield from Path("/etc/libibverbs.d").glob("*")
    yield Path("/etc/ld.so.cache")


def linked_libraries(files: list[Path]) -> set[Path]:
    def is_program(file: Path) -> bool:
        with file.open("rb") as content:
            return content.read(4) == b"\x7fELF"

    found: set[Path] = set()
    for file in filter(is_program, files):
        # ldd fails for a statically linked program, which needs no libraries.
        listing = subprocess.run(["ldd", file], capture_output=True, text=True).stdout
        paths = re.findall(r"^\t(?:\S+ => )?(/.*) \(0x", listing, re.MULTILINE)
        found.update(Path(os.path.normpath(path)) for path in paths)
    return found


def contents(programs: list[Path], left_out: list[str]) -> dict[Path, Path]:
    """Maps each path in the image to the file on this host that is copied there."""
    package = importlib.util.find_spec("shardwire")
    if package is None or package.origin is None:
        sys.exit(f"{sys.executable} has no shardwire; install it, or set PYTHONPATH=build/python")
    own = Path(package.origin).parent
    files: dict[Path, Path] = {}
    for entry in [own, *own.parent.glob("shardwire*.dist-info")]:
        files.update(files_under(entry, OWN_PACKAGE / entry.name))
    installed = {Path(sysconfig.get_path(kind)) for kind in ["purelib", "platlib"]}
    for entry in (entry for folder in installed for entry in folder.glob("*")):
        if entry != own and not any(fnmatch(entry.name, glob) for glob in left_out):
            files.update(files_under(entry, PACKAGES / entry.name))
    for entry in Path(sysconfig.get_path("stdlib")).iterdir():
        if entry.name not in ["site-packages", "test"]:
            files.update(files_under(entry, entry))
    for program in programs:
        if not program.exists():
            sys.exit(f"there is no {program}; name the files and folders of your program")
        files.update(files_under(program, Path("/app") / program.resolve().name))
    files.update((file, file) for file in [Path(sys.executable).resolve(), *system_files()])
    # A library that ships inside a package has been copied with it, and needs no second copy.
    packaged = {source.resolve() for target, source in files.items() if target != source}
    libraries = linked_libraries(list(files.values()))
    return files | {one: one for one in libraries if one.resolve() not in packaged}


def write_layer(path: Path, files: dict[Path, Path]) -> None:
    links = {
        Path("/usr/local/bin/python"): Path(sys.executable).resolve(),
        Path("/usr/local/bin/shardwire"): OWN_PACKAGE / "shardwire/bin/shardwire",
    }
    users = Path("/etc/passwd")
    writable = [Path("/tmp"), Path("/home/user")]
    folders = {parent for one in [*files, *links, users, *writable] for parent in one.parents}

    def entry(target: Path, kind: bytes, mode: int) -> tarfile.TarInfo:
        made = tarfile.TarInfo(str(target.relative_to("/")))
        made.type, made.mode = kind, mode
        return made

    with tarfile.open(path, "w") as layer:
        for folder in sorted((folders | set(writable)) - {Path("/")}):
            layer.addfile(entry(folder, tarfile.DIRTYPE, 0o1777 if folder in writable else 0o755))
        for target, source in sorted(files.items()):
            about = source.stat()
            file = entry(target, tarfile.REGTYPE, 0o755 if about.st_mode & 0o100 else 0o644)
            # Keep the time, or Python would treat the cached bytecode as out of date.
            file.size, file.mtime = about.st_size, int(about.st_mtime)
            with source.open("rb") as content:
                layer.addfile(file, content)
        for target in sorted(links.keys() - files.keys()):
            link = entry(target, tarfile.SYMTYPE, 0o777)
            link.linkname = str(links[target])
            layer.addfile(link)
        add_text(layer, "etc/passwd", f"user:x:{USER}:{USER}::/home/user:/nonexistent\n")


def add_text(archive: tarfile.TarFile, name: str, text: str) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(text.encode())
    archive.addfile(entry, io.BytesIO(text.encode()))


def write_image(out: Path, tag: str, files: dict[Path, Path]) -> None:
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:
        layer = Path(folder) / "layer.tar"
        write_layer(layer, files)
        with layer.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        variables = [
            "PATH=/usr/local/bin:/usr/bin",
            "HOME=/home/user",
            f"PYTHONPATH={OWN_PACKAGE}:{PACKAGES}",
            "PYTHONUNBUFFERED=1",
        ]
        process = {"User": f"{USER}:{USER}", "WorkingDir": "/app", "Env": variables}
        config = {
            "architecture": ARCHITECTURES.get(platform.machine(), platform.machine()),
            "os": "linux",
            "config": process | {"Cmd": ["python", "-m", "shardwire.rank"]},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": [layer.name]}]
        with tarfile.open(out, "w") as image:
            image.add(layer, layer.name)
            add_text(image, "config.json", json.dumps(config))
            add_text(image, "manifest.json", json.dumps(manifest))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, metavar="ARCHIVE")
    parser.add_argument("programs", type=Path, nargs="*", metavar="FILE", help="goes into /app")
    parser.add_argument("--tag", default="shardwire:local", help="the image's name")
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="GLOB",
        help="leaves out the installed packages that match this glob",
    )
    arguments = parser.parse_intermixed_args()
    write_image(arguments.out, arguments.tag, contents(arguments.programs, arguments.without))


if __name__ == "__main__":
    main()
