"""Turns each link of a reference page into the reference that its target holds."""

import json
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import docstrings
import headers


def _without_comments(text: str) -> str:
    return re.sub(r"(?m)^\s*//.*", "", text)


@dataclass
class References:
    root: Path
    program: Path
    problems: list[str] = field(default_factory=list)

    def expand(self, title: str, source: Path, choice: str) -> str:
        """`choice` is the link's title in quotes, which selects a part of a header."""
        if source.suffix == ".hpp":
            parts = self._header(title, source, choice)
        elif source.suffix == ".py":
            parts = self._module(title, source)
        else:
            by_name = {
                "families": self._families,
                "main.cpp": self._commands,
                "settings.json": self._settings,
            }
            parts = by_name[source.name](title, source)
        return "\n\n".join(parts) + "\n"

    def _header(self, title: str, source: Path, choice: str) -> Iterator[str]:
        """Gives the "overview", the "declarations", "only" some of those by name, or everything."""
        name = source.relative_to(self.root)
        yield f"## {title}"
        if choice in ("", "overview"):
            yield (overview := headers.overview(source))
            if choice and not overview:
                self.problems.append(f"{name} has no /// comment at its top")
        if choice == "overview":
            return
        entries = headers.public_entries(source)
        if choice.startswith("only "):
            entries = [one for one in entries if one.names[0] in choice.split()]
        self.problems += [
            f"{name}: {one} has no /// comment" for one in headers.undescribed(entries)
        ]
        yield f"Declared in `shardwire/{name}`."
        yield from headers.as_markdown(entries)

    def _module(self, title: str, source: Path) -> Iterator[str]:
        folder = self.root / "python"
        name = ".".join(source.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
        self.problems += docstrings.undescribed(name, folder)
        options = {"heading": title, "toc_label": title, "show_root_heading": True}
        yield f"::: {name}\n    options: {json.dumps(options)}"

    def _families(self, title: str, folder: Path) -> Iterator[str]:
        yield f"## {title}"
        rows = ["| Family file | `model_type` in `config.json` |", "|---|---|"]
        for file in sorted(folder.glob("*.json")):
            types = json.loads(_without_comments(file.read_text()))["model_types"]
            rows.append(f"| `{file.name}` | {', '.join(f'`{one}`' for one in types)} |")
        yield "\n".join(rows)

    def _settings(self, title: str, source: Path) -> Iterator[str]:
        entries = headers.public_entries(self.root / "base/settings.hpp")
        (fields,) = [one.members or [] for one in entries if one.names == ["settings"]]
        meanings = {name: " ".join(one.text.split()) for one in fields for name in one.names}
        defaults = json.loads(_without_comments(source.read_text()))
        yield f"## {title}"
        for group, lines in re.findall(r'(?m)^  // (.*)\n((?:  ".*\n)+)', source.read_text()):
            rows = ["| Key | Default | Meaning |", "|---|---|---|"]
            for key in re.findall(r'(?m)^  "(\w+)"', lines):
                default = json.dumps(defaults.pop(key)).strip('"')
                rows.append(f"| `{key}` | {default and f'`{default}`'} | {meanings[key]} |")
            yield from (f"### {group}", "\n".join(rows))
        self.problems += [f"{source.name}: {key} is in no group" for key in defaults]

    def _output(self, *words: str, script: str = "") -> str:
        return subprocess.check_output([self.program, *words], input=script, text=True).strip("\n")

    def _command(self, words: list[str]) -> Iterator[str]:
        text = self._output(*words, "--help")
        yield f"{'#' * max(len(words) + 1, 2)} {' '.join(['shardwire', *words])}"
        yield f"```text\n{text}\n```"
        if listed := re.search(r"(?m)^(?:Subc|C)ommands:\n((?:  .*\n?)+)", text):
            for name in re.findall(r"(?m)^  (\w+)", listed[1]):
                yield from self._command([*words, name])

    def _commands(self, _title: str, _source: Path) -> Iterator[str]:
        yield from self._command([])
        listing = self._output("repl", script="help\n")
        yield from ("## The REPL's commands", f"```text\n{listing}\n```")
        for name in dict.fromkeys(re.findall(r"(?m)^  (\w+)", listing)):
            text = self._output("repl", script=f"help {name}\n")
            yield from (f"### {name}", f"```text\n{text}\n```")
