#!/usr/bin/env python3
"""Repeats the replay points of `gpudev bench --sweep --json` through C, DPDK and l2fwd_gpu.

It prints a report of the same form. Each program checks its packets, and a wrong one ends the sweep.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

TARGET = Path(__file__).resolve().parent.parent / "target"
NAME = re.compile(r"(host|GPU) replay, (burst|size|queues|slots) (\d+)")
EAL = ["--no-huge", "--no-pci", "--no-shconf", "--no-telemetry", "--log-level=3"]
# The slot count of `gpudev bench`. By default l2fwd_gpu uses fewer for large frames.
SLOTS = 65_536

Json = dict[str, Any]


@dataclass(frozen=True)
class Point:
    name: str
    memory: str
    setting: str
    value: int


def parse_points(report: Json) -> list[Point]:
    names = (NAME.fullmatch(figure["name"]) for figure in report["figures"])
    return [Point(n[0], n[1].lower(), n[2], int(n[3])) for n in names if n]


def subsample_points(points: list[Point], step: int) -> list[Point]:
    """Every `step`th point of each series, and its last."""
    kept = []
    for _, group in groupby(points, lambda point: (point.memory, point.setting)):
        *series, last = group
        kept += [*series[::step], last]
    return kept


def run_json_command(command: list[str], device: str) -> list[Json]:
    environment = os.environ | {"GPUDEV_TEST_DEVICE": device}
    output = subprocess.check_output(command, env=environment, text=True)
    return [json.loads(line) for line in output.splitlines()]


def measure_c_program(
    series_name: str, command: list[str], points: list[Point], timing: str, device: str
) -> list[Json]:
    """Measures all points in one process, because CUDA is slow to initialize."""
    arguments = [f"{p.memory},{p.setting}={p.value},{timing}" for p in points]
    figures = run_json_command(command + arguments, device)
    return [
        figure | {"name": f"{series_name}: {point.name}"}
        for point, figure in zip(points, figures, strict=True)
    ]


def measure_forwarder(program: Path, point: Point, seconds: float, device: str) -> Json:
    settings = {"device": device, "traffic": "replay", "duration": seconds}
    settings |= {"memory": point.memory, "slots": SLOTS, point.setting: point.value}
    options = [f"--{key}={value}" for key, value in settings.items()]
    [result] = run_json_command([str(program), "--json", *options], device)
    rates = dict.fromkeys(["median", "min", "max"], round(result["mpps"], 2))
    return {"name": f"l2fwd_gpu: {point.name}", "unit": "Mpps", **rates}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("report", type=Path, help="output of `gpudev bench --sweep --json`")
    add("--device", default="0", help="the device that it measured")
    add("--milliseconds", type=int, default=30, help="duration of each run")
    add(
        "--programs",
        type=Path,
        default=TARGET / "c",
        help="directory of bench-ring and bench-mbuf",
    )
    add("--eal", type=shlex.split, default="", help="more options for DPDK")
    add(
        "--forwarder",
        type=Path,
        default=TARGET / "release/l2fwd_gpu",
        help="path of l2fwd_gpu",
    )
    add("--step", type=int, default=1, help="measure every Nth point with l2fwd_gpu")
    options = parser.parse_args()
    if options.step < 1:
        parser.error(f"--step={options.step} must be at least 1")
    return options


def run_sweep(options: argparse.Namespace) -> Json:
    report: Json = json.loads(options.report.read_text())
    points, runs = parse_points(report), report["runs"]
    if not points:
        raise ValueError(f"{options.report} has no replay point of a sweep")
    ring, mbuf = (str(options.programs / name) for name in ["bench-ring", "bench-mbuf"])
    timing = f"runs={runs},milliseconds={options.milliseconds}"
    figures = []
    for series_name, command in [
        ("C frames", [ring, "frames"]),
        ("C packets", [ring, "packets"]),
        ("DPDK mbufs", [mbuf, *EAL, *options.eal, "--"]),
    ]:
        figures += measure_c_program(
            series_name, command, points, timing, options.device
        )
    # The forwarder reports one figure per process, so one long run replaces the short ones.
    seconds = runs * options.milliseconds / 1000
    for point in subsample_points(points, options.step):
        figures += [
            measure_forwarder(options.forwarder, point, seconds, options.device)
        ]
    return report | {"figures": figures, "skipped": []}


def main() -> None:
    try:
        print(json.dumps(run_sweep(parse_options()), indent=2, sort_keys=True))
    except subprocess.CalledProcessError as error:
        sys.exit(f"sweep.py: {error.cmd[0]} failed with status {error.returncode}")
    except (OSError, ValueError) as error:
        sys.exit(f"sweep.py: {error}")


if __name__ == "__main__":
    main()
