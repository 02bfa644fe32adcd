#!/usr/bin/env python3
"""Draws docs/plots/*.svg from the results in docs/results. Needs matplotlib."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"
MBUF_COLOUR, FRAME_COLOUR = "#1f6fb2", "#8fb8d9"
DPDK_COLOUR, BEST_COLOUR = "#8a8a8a", "#c9c9c9"
SETTINGS = ["burst", "size", "queues", "slots"]

Medians = dict[str, float]


def read_medians(name: str) -> Medians:
    """Reads the report of `gpudev bench --json`, or a peer's JSON lines."""
    path = DOCS / "results" / name
    text = path.read_text()
    if path.suffix == ".jsonl":
        figures = [json.loads(line) for line in text.splitlines()]
    else:
        figures = json.loads(text)["figures"]
    return {figure["name"]: figure["median"] for figure in figures}


def get_best_dpdk_rate(peers: Medians, queues: int) -> float:
    """Returns DPDK's highest rate over all kernels and burst sizes."""
    return max(
        rate
        for name, rate in peers.items()
        if name.startswith("dpdk.host.") and f".q{queues}." in name
    )


def plot_rates(gpudev: Medians, peers: Medians) -> None:
    """Compares like work: DPDK gets 16 blocks per queue, and gpudev reads mbufs too."""
    cases = [(1, "host packets, replay"), (8, "host packets, 8 queues, replay")]
    figure, axes = plt.subplots(1, 2, figsize=(10, 2.1), layout="constrained")
    for plot, (queues, frames_name) in zip(axes, cases, strict=True):
        dpdk_rate = peers[f"dpdk.host.persistent_16_blocks.q{queues}.b32"]
        mbuf_rate = gpudev[f"DPDK mbufs: host replay, queues {queues}"]
        rows = [
            ("gpudev without mbufs, bursts of 32", gpudev[frames_name], FRAME_COLOUR),
            ("DPDK, best burst size", get_best_dpdk_rate(peers, queues), BEST_COLOUR),
            ("DPDK, bursts of 32", dpdk_rate, DPDK_COLOUR),
            ("gpudev with mbufs, bursts of 32", mbuf_rate, MBUF_COLOUR),
        ]
        labels, rates, colours = zip(*rows, strict=True)
        bars = plot.barh(labels, rates, color=colours)
        plot.bar_label(bars, fmt="%.0f", padding=3)
        title = f"Host packets, {queues} core{'s' * (queues > 1)} (Mpps)"
        plot.set_title(title, loc="left", fontsize=10)
        plot.margins(x=0.15)
        plot.set_xticks([])
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "plots" / "rates.svg", metadata={"Date": None})


def plot_sweep(sweep: Medians) -> None:
    programs = ["C frames", "C packets", "DPDK mbufs", "l2fwd_gpu"]
    rows = [
        ["GPU replay", "host replay", "host fresh"],
        [f"{program}: host replay" for program in programs],
        [f"{program}: GPU replay" for program in programs],
    ]
    figure, axes = plt.subplots(
        3, 4, figsize=(11, 8), layout="constrained", sharex="col", sharey=True
    )
    for plots, row in zip(axes, rows, strict=True):
        for plot, setting in zip(plots, SETTINGS, strict=True):
            for series in row:
                prefix = f"{series}, {setting} "
                points = {
                    int(name.removeprefix(prefix)): rate
                    for name, rate in sweep.items()
                    if name.startswith(prefix)
                }
                plot.plot(list(points), list(points.values()), ".-", label=series)
            plot.set_xscale("linear" if setting == "queues" else "log")
            plot.set_yscale("log")
            plot.set_xlabel(setting)
            plot.grid(alpha=0.3)
            plot.label_outer()
        plots[0].set_ylabel("Mpps")
        plots[1].legend(fontsize=8, loc="lower left")
    figure.savefig(DOCS / "plots" / "sweep.svg", metadata={"Date": None})


def main() -> None:
    # Makes the SVG output reproducible.
    plt.rcParams.update({"svg.hashsalt": "gpudev", "svg.fonttype": "none"})
    (DOCS / "plots").mkdir(exist_ok=True)
    gpudev = read_medians("bench.json") | read_medians("mbufs.jsonl")
    plot_rates(gpudev, read_medians("peers.jsonl"))
    plot_sweep(read_medians("sweep.json") | read_medians("sweep-others.json"))


if __name__ == "__main__":
    main()
