"""Reads the `///` comments of a C++ header, and the declarations that they describe."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

TYPES = {"class_specifier", "struct_specifier", "enum_specifier"}
DECLARATIONS = TYPES | {
    "alias_declaration",
    "concept_definition",
    "declaration",
    "enumerator",
    "field_declaration",
    "function_definition",
    "template_declaration",
}
# These do what the language says, so they need no description.
OBVIOUS = re.compile(r"= (default|delete);$|\boperator\b|^(virtual )?~|^(constexpr )?\w+\(\);$")


@dataclass
class Entry:
    """One comment, and the declarations that follow it with no blank line between."""

    text: str
    names: list[str] = field(default_factory=list)
    declarations: list[str] = field(default_factory=list)
    members: list["Entry"] | None = None


def _source(node: Node) -> str:
    return str((node.text or b"").decode())


def overview(header: Path) -> str:
    """The comment at the top of the file, or nothing."""
    found = re.search(r"^#pragma once\n\n((?:///.*\n)+)\n", header.read_text(), re.MULTILINE)
    return re.sub(r"(?m)^/// ?", "", found[1]) if found else ""


def _inner(node: Node) -> Node:
    """Looks through a template's parameters, and through the field that a nested type makes."""
    if node.type == "template_declaration":
        return _inner(node.named_children[-1])
    kind = node.child_by_field_name("type")
    return kind if kind and kind.type in TYPES and kind.child_by_field_name("body") else node


def _name(node: Node) -> str:
    if node.type == "operator_cast":
        return _source(node).partition("(")[0]
    if inner := node.child_by_field_name("name") or node.child_by_field_name("declarator"):
        return _name(inner)
    return _name(node.named_children[0]) if node.type == "reference_declarator" else _source(node)


def _without_body(node: Node) -> str:
    inner = _inner(node)
    ends = [one for one in inner.children if one.type == "field_initializer_list"]
    end = next(iter(ends), inner.child_by_field_name("body"))
    text = (node.text or b"")[: end.start_byte - node.start_byte if end else None].decode()
    text = textwrap.dedent(" " * node.start_point.column + text).strip()
    return text if text.endswith(";") or node.type == "enumerator" else text + ";"


def _public_nodes(scope: Node, is_public: bool) -> Iterator[Node]:
    for node in scope.named_children:
        if node.type == "access_specifier":
            is_public = _source(node) == "public"
        elif node.type == "namespace_definition":
            body = node.child_by_field_name("body")
            if body and _name(node).split("::")[-1] != "detail":
                yield from _public_nodes(body, True)
        elif is_public:
            yield node


def _entries(scope: Node, is_public: bool = True) -> list[Entry]:
    entries: list[Entry] = []
    entry, last_row = Entry(""), -2
    for node in _public_nodes(scope, is_public):
        is_comment = _source(node).startswith("///")
        if node.start_point.row > last_row + 1 or (is_comment and entry.names):
            entry = Entry("")
        last_row = node.end_point.row
        if is_comment:
            entry.text += re.sub(r"^/// ?", "", _source(node)) + "\n"
        if node.type not in DECLARATIONS:
            continue
        inner, declaration = _inner(node), _without_body(node)
        body = inner.child_by_field_name("body") if inner.type in TYPES else None
        is_only_named = re.fullmatch(r"(?s)(template <.*>\s+)?(class|struct) \w+;", declaration)
        if (is_only_named and not body) or (not entry.text and OBVIOUS.search(declaration)):
            continue
        if not entry.names:
            entries.append(entry)
        entry.names.append(_name(inner))
        entry.declarations.append(declaration)
        if body:
            entry.members = (entry.members or []) + _entries(body, inner.type != "class_specifier")
    return [one for one in entries if not one.text.startswith("Internal.")]


def public_entries(header: Path) -> list[Entry]:
    """What is neither private, nor in a namespace `detail`, nor marked `/// Internal.`."""
    tree = Parser(Language(tree_sitter_cpp.language())).parse(header.read_bytes())
    return _entries(tree.root_node)


def undescribed(entries: list[Entry], scope: str = "") -> Iterator[str]:
    for entry in entries:
        if not entry.text:
            yield from (scope + name for name in entry.names)
        yield from undescribed(entry.members or [], f"{scope}{entry.names[0]}::")


def as_markdown(entries: list[Entry], scope: str = "") -> Iterator[str]:
    for entry in entries:
        names = ", ".join(f"`{scope}{name}`" for name in dict.fromkeys(entry.names))
        yield f"{'####' if scope else '###'} {names}"
        yield "```cpp\n" + "\n".join(entry.declarations) + "\n```"
        yield re.sub(r"(?m)^### ", "#### ", entry.text)
        yield from as_markdown(entry.members or [], f"{scope}{entry.names[0]}::")
