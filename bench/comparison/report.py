"""The results as JSON, as a table in Markdown, and as a plot."""

import importlib
import json
import os
import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from .heats import Heat

PACKAGES = ["torch", "nixl-cu12", "mooncake-transfer-engine-non-cuda", "torchmonarch", "torchstore"]
PATHS = {"host": "one host", "bbr": "TCP under BBR"}


def _versions(build: Path) -> dict[str, str]:
    found = {}
    for name in [*PACKAGES, "ray"]:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    programs: dict[str, list[Any]] = {
        "shardwire": [build / "bin/shardwire", "--version"],
        "ucx": [build / "ucx/bin/ucx_info", "-v"],
        "iperf3": ["iperf3", "--version"],
    }
    for name, command in programs.items():
        with suppress(OSError, subprocess.SubprocessError, IndexError):
            found[name] = re.findall(r"\d+\.[\d.]+", subprocess.check_output(command, text=True))[0]
    return found


def _speed(heat: Heat, name: str) -> str:
    seconds = heat.median(name)
    if heat.bytes < 4096:
        return f"{seconds * 1e6:.4g} us"
    return f"{heat.bytes / seconds / 1e9:.3g} GB/s"


def table(heats: list[Heat]) -> str:
    rows = [
        "| Job | Path | Beside | It | Shardwire, and how many times as fast |",
        "|---" * 5 + "|",
    ]
    for heat in heats:
        if heat.error:
            theirs, ours = "cannot run", heat.error.splitlines()[0].replace("|", "/")[:200]
        else:
            theirs = _speed(heat, heat.peer)
            ours = "; ".join(
                f"{name.removeprefix('Shardwire').strip(', ')} {_speed(heat, name)}, "
                f"{heat.median(heat.peer) / heat.median(name):.2f}x".strip()
                for name in heat.seconds
                if name != heat.peer
            )
            if heat.staging_bytes:
                sizes = (f"{one / 1e6:.1f}" for one in heat.staging_bytes.values())
                ours += f"; staging {' and '.join(sizes)} MB"
        rows.append(f"| {heat.job} | {heat.path} | {heat.peer} | {theirs} | {ours} |")
    return "\n".join(rows) + "\n"


def _rates(heats: list[Heat], path: str, job: str) -> dict[str, dict[int, float]]:
    """GB/s by contestant and size. Shardwire's are the median of its heats."""
    found: dict[str, dict[int, list[float]]] = {}
    for heat in heats:
        is_wanted = heat.path == path and heat.job.startswith(job) and not heat.error
        for name in heat.seconds if is_wanted and heat.peer != "fp32 source" else []:
            label = "Shardwire, from Python" if name == "Python" else name
            rate = heat.bytes / heat.median(name) / 1e9
            found.setdefault(label, {}).setdefault(heat.bytes, []).append(rate)
    return {
        name: {size: sorted(rates)[len(rates) // 2] for size, rates in sorted(by_size.items())}
        for name, by_size in found.items()
    }


def plot(heats: list[Heat], file: Path) -> None:
    matplotlib = importlib.import_module("matplotlib")
    matplotlib.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure = importlib.import_module("matplotlib.figure").Figure((10, 7), layout="constrained")
    colours: dict[str, str] = {"memcpy": "black", "iperf3": "black", "bare loop": "black"}
    palette = [f"C{i}" for i in (0, 1, 2, 4, 5, 6, 7, 8, 9)]

    def colour(name: str) -> str:
        if name.startswith("Shardwire"):
            return "crimson"
        return colours.setdefault(name.split(",")[0], palette[(len(colours) - 3) % len(palette)])

    dashes = {"ordinary": "--", "from Python": ":", "mapped": "--"}
    for (path, words), (top, bottom) in zip(PATHS.items(), figure.subplots(2, 2).T, strict=True):
        for name, rates in _rates(heats, path, "read ").items():
            style = dashes.get(name.rpartition(", ")[2], "-")
            top.loglog([*rates], [*rates.values()], style, marker=".", c=colour(name), label=name)
        top.set(title=f"One read, {words}", xlabel="bytes", ylabel="GB/s")
        if top.lines:
            top.legend(fontsize=7, loc="lower right", ncols=2)
        best = {name: max(one.values()) for name, one in _rates(heats, path, "reference").items()}
        names = sorted(best, key=best.__getitem__)
        bars = bottom.barh(names, [best[one] for one in names], color=[*map(colour, names)] or None)
        bottom.bar_label(bars, fmt="%.1f", padding=2)
        bottom.margins(x=0.1)
        bottom.set(title=f"The reference job, {words}", xlabel="GB/s")
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def write(heats: list[Heat], build: Path, folder: Path) -> None:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    results = {
        "processor": processor[0] if processor else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "versions": _versions(build),
        "heats": [*map(asdict, heats)],
    }
    (folder / "results.json").write_text(json.dumps(results, indent=1))
    (folder / "results.md").write_text(table(heats))
    plot(heats, folder / "results.svg")
