#!/usr/bin/python3
"""docs.py: fails on a broken link, and on a command in the README that nothing runs.
docs.py KIND [PAGE]: prints the blocks of that kind, by default the README's, for what runs them.

A block's kind is the last word after its opening fence, which readers do not see.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

TOP = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)


def blocks(text: str) -> list[tuple[str, str]]:
    return [(label.split(" ")[-1], body) for label, body in BLOCK.findall(text)]


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=TOP, text=True)


def unrun_commands(readme: str) -> Iterator[str]:
    callers = git("grep", "-hF", ".ci/docs.py", "--", ".ci", "lab", ":!.ci/docs.py")
    # Not in a comment, and not of another page.
    kinds = re.findall(r"(?m)^[^#\n]*\.ci/docs\.py ([a-z,_]+)(?![a-z,_]| \S+\.md)", callers)
    for kind, body in blocks(readme):
        if kind not in kinds:
            yield f"nothing asks .ci/docs.py for the kind {kind!r}, and so runs {body!r}"
    code = "".join(body for _, body in blocks(readme))
    prose = BLOCK.sub("", readme)
    for line in re.findall(r"^(?:    |\t).*|.*(?:```|~~~|<pre|<code).*", prose, re.MULTILINE):
        yield f"nothing runs {line!r}; put it in a fenced block"
    for span in re.findall(r"`([^`]+)`", prose):
        if len(span.split()) > 1 and " ".join(span.split()) not in code:
            yield f"nothing runs {span!r}; put it in a block too"


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path, text: str) -> Iterator[str]:
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", BLOCK.sub("", text)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"no {path}#{anchor}"


def check() -> None:
    readme = TOP / "README.md"
    text = readme.read_text()
    faults = [f"README.md: {fault}" for fault in unrun_commands(text)]
    for name in git("ls-files", ":(glob)*.md", "docs/*.md").split():
        faults += [f"{name}: {it}" for it in broken_links(TOP / name, (TOP / name).read_text())]
    # The checks must be able to fail.
    for bad in ["```sh\nls\n```", "    ls", "`ferrib x`", "[a](b.md)", "[a](#b)"]:
        if not [*unrun_commands(f"{text}\n{bad}\n"), *broken_links(readme, bad)]:
            faults.append(f"the check misses {bad!r}")
    if faults:
        sys.exit("\n".join(f"error: {fault}" for fault in faults))


def extract(kind: str, page: str = "README.md") -> None:
    found = [body for its_kind, body in blocks((TOP / page).read_text()) if its_kind == kind]
    if not found:
        sys.exit(f"error: {page} has no block of the kind {kind!r}")
    print(*found, sep="", end="")


if __name__ == "__main__":
    if sys.argv[1:]:
        extract(*sys.argv[1:])
    else:
        check()
