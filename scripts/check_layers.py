#!/usr/bin/env python3
"""Fails if a module of crates/lina imports from its own layer or a higher one."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).resolve().parent.parent / "crates/lina/src"

# From the lowest layer to the highest. docs/architecture.md describes each module.
LAYERS = [
    ["runtime", "pattern", "telemetry"],
    ["retry"],
    ["config"],
    ["storage", "blob"],
    ["node"],
    ["topology"],
    ["context"],
    ["forwarding", "discovery"],
    ["producer", "consumer"],
    ["actions", "bridge", "admin"],
    ["once"],
    ["client", "builder", "blocking", "testing"],
]
LAYER_INDEXES = {module: index for index, layer in enumerate(LAYERS) for module in layer}
# The facade's modules may import each other, and the crate's re-exports.
FACADE_INDEX = len(LAYERS) - 1


def list_first_segments(text: str) -> Iterator[str]:
    """Yields the first segment of the path at the start of `text`, or of each path in a group."""
    depth = 0
    is_first = True
    for token in re.findall(r"\w+|[{},*]", text):
        if token == "{":
            depth += 1
        elif token == "}":
            depth -= 1
        elif token == ",":
            is_first = depth == 1
        elif is_first:
            yield token
            is_first = False
        if depth == 0:
            return


def list_imports(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the line number and the name of each item that `path` takes from the crate root."""
    # Documentation may link to any layer.
    code = re.sub(r"^\s*?//.*$", lambda match: "\n" * match[0].count("\n"), path.read_text(), flags=re.MULTILINE)
    parts = path.relative_to(SOURCE_DIRECTORY).parts
    depth = len(parts) - (parts[-1] == "mod.rs")
    # Only an unindented `use` is certain not to be inside an inline module.
    root_pattern = rf"\bcrate::|^use (?:super::){{{depth}}}"
    for match in re.finditer(root_pattern, code, flags=re.MULTILINE):
        line_number = code.count("\n", 0, match.start()) + 1
        statement = code[match.end() :].partition(";")[0]
        for name in list_first_segments(statement):
            yield line_number, name


def list_violations(path: Path) -> Iterator[str]:
    relative_path = path.relative_to(SOURCE_DIRECTORY)
    module = relative_path.parts[0].removesuffix(".rs")
    if module not in LAYER_INDEXES:
        yield f"{relative_path}: the module {module} is missing from LAYERS"
        return
    if LAYER_INDEXES[module] == FACADE_INDEX:
        return
    for line_number, name in list_imports(path):
        if name != module and LAYER_INDEXES.get(name, FACADE_INDEX) >= LAYER_INDEXES[module]:
            yield f"{relative_path}:{line_number}: {module} imports crate::{name}, which is not a module in a lower layer"


def main() -> int:
    paths = sorted(set(SOURCE_DIRECTORY.rglob("*.rs")) - {SOURCE_DIRECTORY / "lib.rs"})
    violations = [violation for path in paths for violation in list_violations(path)]
    for violation in violations:
        print(violation, file=sys.stderr)
    return 1 if violations or not paths else 0


if __name__ == "__main__":
    sys.exit(main())
