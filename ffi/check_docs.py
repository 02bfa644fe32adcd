"""Checks that every public C function documents its parameters, result and thread safety.

Usage: check_docs.py HEADER...
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Names that end in an underscore are private.
FUNCTION = re.compile(
    r"^(?P<comment>/\*\*(?:(?!\*/).)*\*/\n)?(?:static inline )?"
    r"(?P<type>(?:const )?\w+ \**)(?P<name>gpudev_\w*[^\W_])\((?P<parameters>[^)]*)\)",
    re.MULTILINE | re.DOTALL,
)
INFALLIBLE = {"gpudev_count"}


def find_omissions(function: re.Match[str]) -> Iterator[str]:
    comment, result_type = function["comment"] or "", function["type"].strip()
    declared = re.findall(r"[ *](\w+)\s*(?:,|$)", function["parameters"])
    documented = re.findall(r"@param (\w+) \S", comment)
    if documented != declared:
        yield f"@param lists {documented}, but the parameters are {declared}"
    result = comment.partition("@return ")[2]
    if result_type != "void" and not result:
        yield "no @return"
    if result_type == "int":
        if function["name"] not in INFALLIBLE and not re.search(r"-E[A-Z2]+\b", result):
            yield "@return lists no errno"
        if " * Threads: " not in comment:
            yield "no Threads line"


def main(headers: list[str]) -> None:
    errors = []
    for header in headers:
        functions = list(FUNCTION.finditer(Path(header).read_text()))
        if not functions:
            errors.append(f"{header}: no function found")
        for function in functions:
            prefix = f"{header}: {function['name']}: "
            errors += [prefix + omission for omission in find_omissions(function)]
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main(sys.argv[1:])
