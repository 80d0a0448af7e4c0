"""Run every comparison, and write their tables and a plot into a folder.

python -m benchmarks OUTPUT [--data FOLDER] [--tiny]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import picture

# The module, its arguments, and those that make it tiny; None if it has no tiny size.
_RUNS = {
    "Mixing": ("mixing", "", "--only volatility-short --keys 1 --warmup 30 --draws 20"),
    "Epidemics": ("epidemic", "", "--only town --keys 1 --warmup 20 --draws 10"),
    "Other libraries": ("peers", "", "--length 20 --draws 20"),
    "The first call": ("first_call", "", None),
    "Where a guide helps little": ("fallback", "", None),
    "Through NumPyro": ("numpyro_kernel", "", None),
    "Sweep cost": ("sweeps", "--work 4e6", "--particles 4 --chains 1 --length 10 --work 100"),
    "A whole analysis": ("workflow", "", None),
    "Scale": ("scale", "", "--sizes 10 --draws 2"),
    "Cores": ("cores", "", None),
}
_TAKE_DATA = "mixing", "epidemic", "first_call", "numpyro_kernel"


def output_of(module: str, arguments: list[str]) -> str:
    """In a process of its own, so that it reports its own compilation and peak memory."""
    pinned = module != "cores" and hasattr(os, "sched_setaffinity")
    pin = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] if pinned else []
    command = [*pin, sys.executable, "-m", f"benchmarks.{module}", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--data", type=Path, help="a folder with the published series")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    args = parser.parse_args(arguments)
    args.output.mkdir(parents=True, exist_ok=True)
    report, text = args.output / "benchmarks.md", "# Benchmarks\n"
    for title, (module, usual, tiny) in _RUNS.items():
        if (own := tiny if args.tiny else usual) is None:
            continue
        print(title, flush=True)
        data = ["--data", str(args.data)] if args.data and module in _TAKE_DATA else []
        text += f"\n## {title}\n\n{output_of(module, own.split() + data)}"
        if data and module in _TAKE_DATA[:2]:  # these have simulated series as well
            text += f"\n{output_of(module, own.split())}"
        report.write_text(text, encoding="utf-8")
    picture.draw(report, args.output / "mixing.png")


if __name__ == "__main__":
    main()
