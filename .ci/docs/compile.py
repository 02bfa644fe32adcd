"""Compiles the Rust, C and CUDA C++ code blocks of the given Markdown files.

A block that is not a whole program is compiled as the body of a function, whose
variables are declared in fragment.rs or fragment.c in this directory.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

TEMPLATE_DIRECTORY = Path(__file__).parent
CODE_BLOCK = re.compile(r"^```(\w+)[^\n]*\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RUST_CRATES = ["gpudev", "gpudev_kernel"]


def read_output(command: str) -> str:
    return subprocess.check_output(shlex.split(command), text=True)


def build_rustc_command() -> list[str]:
    """Checks the crates, and returns a rustc command that can import them."""
    command = ["rustc", "--edition=2024", "--crate-type=lib", "--emit=metadata"]
    output = read_output("cargo check -q -p gpudev --message-format json")
    for message in map(json.loads, output.splitlines()):
        if "filenames" in message and message["target"]["name"] in RUST_CRATES:
            path = Path(message["filenames"][0])
            command += [f"--extern={message['target']['name']}={path}"]
            command += [f"-Ldependency={path.parent}"]
    return [*command, "-Aunused", "-Dunused_must_use", "-Ddeprecated"]


def build_cc_command() -> list[str]:
    dpdk_flags = read_output("pkg-config --cflags libdpdk")
    return shlex.split(
        "cc -fsyntax-only -Wall -Wextra -Werror -Wno-unused -Wno-unused-parameter "
        f"-DALLOW_EXPERIMENTAL_API -Iffi/include {re.sub(r'(^| )-I', ' -isystem ', dpdk_flags)}"
    )


def wrap_fragment(template_name: str, code: str) -> str:
    template = (TEMPLATE_DIRECTORY / template_name).read_text()
    return template.replace("/* FRAGMENT */", code)


def compile_page(page: Path, scratch: Path, rustc: list[str], cc: list[str]) -> bool:
    """Returns whether every code block of `page` compiles."""
    text, modules, is_valid = page.read_text(), "", True
    for block in CODE_BLOCK.finditer(text):
        language, code = block.groups()
        if " file=" in block[0].partition("\n")[0]:
            continue  # Part of a package, which .ci/checks/ptx-build.sh builds and runs.
        function = re.search(r"packet_function!\(\w+, (\w+)\)", code)
        if language == "rust" and function:
            # Later blocks of the page can use the function's module and its PTX.
            source = scratch / f"{function[1]}.rs"
            modules += f"mod {function[1]};\n"
            ptx = str(source.with_suffix(".ptx"))
            command = ["scripts/rust-to-ptx", str(source), ptx]
        elif language == "rust":
            source = scratch / "block.rs"
            if "fn main(" not in code:
                code = wrap_fragment("fragment.rs", code) + modules
            command = [*rustc, f"--out-dir={scratch}", str(source)]
        elif language == "c":
            source = scratch / "block.c"
            if "int main(" not in code:
                code = wrap_fragment("fragment.c", code)
            command = [*cc, str(source)]
        elif language in ("cpp", "cuda"):
            source = scratch / "block.cu"
            command = [f"{os.environ['CUDA_HOME']}/bin/nvcc", "-ptx", "-rdc=true"]
            command += ["-Werror=all-warnings", "-Ikernel/include", "-Iffi/include"]
            command += [str(source), "-o", str(scratch / "block.ptx")]
        else:
            continue
        source.write_text(code)
        if subprocess.run(command, check=False).returncode != 0:
            line = text.count("\n", 0, block.start()) + 1
            print(f"{page}:{line}: the {language} block does not compile", flush=True)
            is_valid = False
    return is_valid


if __name__ == "__main__":
    compilers = build_rustc_command(), build_cc_command()
    with tempfile.TemporaryDirectory() as directory:
        results = [
            compile_page(Path(page), Path(directory), *compilers)
            for page in sys.argv[1:]
        ]
    sys.exit(not all(results))
