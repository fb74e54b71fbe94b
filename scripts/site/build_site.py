"""Builds the manual as a site with MkDocs. It fails on a dead link or a missing description."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from references import References

HERE = Path(__file__).parent
SOURCE_LINK = re.compile(r'(?m)^- \[(.*)\]\((\S+?)(?: "(.*)")?\)$')
LANGUAGES = {".cpp": "cpp", ".json": "json", ".py": "python", ".sbatch": "sh", ".yaml": "yaml"}


def with_references(page: Path, references: References) -> str:
    def expand(link: re.Match[str]) -> str:
        source = (page.parent / link[2]).resolve()
        return references.expand(link[1], source, link[3] or "") if source.exists() else link[0]

    text = page.read_text()
    return SOURCE_LINK.sub(expand, text) if page.parent.name == "reference" else text


def with_source_pages(text: str, page: Path, root: Path, pages: Path) -> str:
    """Gives each linked source file a page of its own, since a browser would only download it."""

    def show(link: re.Match[str]) -> str:
        source = (page.parent / link[1]).resolve()
        if source.suffix not in LANGUAGES or not source.is_file():
            return link[0]
        name = source.relative_to(root)
        (pages / name).parent.mkdir(parents=True, exist_ok=True)
        code = f"````{LANGUAGES[source.suffix]}\n{source.read_text()}````\n"
        (pages / f"{name}.md").write_text(f"# {name}\n\n{code}")
        return f"]({link[1]}.md)"

    return re.sub(r"\]\(([\w./-]+)\)", show, text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the checkout")
    parser.add_argument("program", type=Path, help="the program shardwire, for its help")
    parser.add_argument("site", type=Path, help="the folder to make")
    arguments = parser.parse_args()
    root = arguments.root.resolve()
    references = References(root, arguments.program)
    with tempfile.TemporaryDirectory() as name:
        folder, pages = Path(name), Path(name, "pages")
        shutil.copytree(root / "docs", pages / "docs")
        shutil.copy(HERE / "site.css", pages)
        for file in "mkdocs.yml", "docstrings.py":
            shutil.copy(HERE / file, folder)
        (folder / "python").symlink_to(root / "python")
        for page in [*root.glob("*.md"), *root.glob("docs/**/*.md")]:
            text = with_source_pages(with_references(page, references), page, root, pages)
            (pages / page.relative_to(root)).write_text(text)
        for problem in references.problems:
            print(problem, file=sys.stderr)
        command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", arguments.site.resolve()]
        env = os.environ | {"NO_MKDOCS_2_WARNING": "1"}
        return subprocess.run(command, cwd=folder, env=env).returncode or bool(references.problems)


if __name__ == "__main__":
    sys.exit(main())
