"""Checks that each module of src/ refers only to modules in lower layers."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From lowest to highest. Modules in the same layer may not refer to each other.
LAYERS = [
    ["error"],
    ["sys"],
    [
        "backend_info"
    ],  # backend/info.rs: plain descriptions of devices, which image reads too.
    ["image"],
    ["backend"],
    ["probe"],
    ["device"],
    ["memory", "wmb"],
    ["compute", "flag"],
    ["packet"],
    ["ring"],
    ["batch"],
    ["cudarc"],
]
LAYER_INDEX = {module: index for index, layer in enumerate(LAYERS) for module in layer}
COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|'\\?"'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)


def read_code(path: Path) -> str:
    """Returns the source without comments and strings, with its line numbers unchanged."""
    return COMMENT_OR_LITERAL.sub(
        lambda match: "\n" * match[0].count("\n"), path.read_text()
    )


def list_first_segments(code: str, start: int) -> Iterator[str]:
    """Yields the first segment of each path in the path or use tree at index `start`."""
    depth, previous = 0, "{"
    for match in re.compile(r"\w+|\S").finditer(code, start):
        token = match[0]
        depth += (token == "{") - (token == "}")
        if depth <= 1 and previous in "{," and token not in "{}":
            yield token
        if depth == 0:
            return
        previous = token


def map_root_names(source_directory: Path) -> dict[str, str]:
    """Maps each module, and each name that lib.rs re-exports, to the module that defines it."""
    code = read_code(source_directory / "lib.rs")
    modules = {module: module for module in re.findall(r"\bmod (\w+);", code)}
    names = {**modules, "backend_info": "backend_info"}
    for module, items in re.findall(r"\buse (\w+)::([^;]+);", code):
        if module in modules:
            names.update(dict.fromkeys(re.findall(r"\w+", items), module))
    return names


def find_violations(source_directory: Path) -> Iterator[str]:
    root_names = map_root_names(source_directory)
    for path in sorted(source_directory.rglob("*.rs")):
        parts = path.relative_to(source_directory).with_suffix("").parts
        module = "backend_info" if parts == ("backend", "info") else parts[0]
        if module == "lib":
            continue
        if module not in LAYER_INDEX:
            yield f"{path}: module {module} is not in LAYERS"
            continue
        code = read_code(path).replace("backend::info", "backend_info")
        if module == "backend_info":
            code = code.replace("super::", "crate::backend::")
        depth = len(parts) - (parts[-1] == "mod")
        # An indented `super` may be in an inline module, where it does not reach the root.
        root_prefix = rf"\bcrate::|^(?:pub\S* )?use (?:super::){{{depth}}}"
        for match in re.finditer(root_prefix, code, re.MULTILINE):
            for name in list_first_segments(code, match.end()):
                target = root_names.get(name, module)
                if name == "*" or (
                    target != module
                    and LAYER_INDEX.get(target, 0) >= LAYER_INDEX[module]
                ):
                    line = code.count("\n", 0, match.start()) + 1
                    yield f"{path}:{line}: {module} refers to {name}, which is not in a lower layer"


if __name__ == "__main__":
    sys.exit("\n".join(find_violations(Path(sys.argv[1]))) or None)
