"""Runs `omnistage run` on a small and a large CSV file, and reports its speed and peak memory.

The stage does nothing, so the figures are the command's own: reading and checking the rows, the
manifest, results.csv, and a `--resume` that finds every row finished.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STAGE = {"type": "function", "call": "./steps.py:echo"}
MB = 2**20 if sys.platform == "darwin" else 2**10  # in the units of `ru_maxrss`


def lay_out(folder: Path, rows: int) -> None:
    (folder / "steps.py").write_text("def echo(prompt):\n    return prompt\n")
    (folder / "pipeline.yaml").write_text(json.dumps({"stages": {"echo": STAGE}}))
    with (folder / "rows.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["prompt", "sku"])
        writer.writerows([f"a harbour, view {number}", f"{number:08}"] for number in range(rows))


def measure(folder: Path, *flags: str) -> tuple[float, float]:
    """Run the job, and return its seconds and the peak megabytes of its largest process."""
    job = ["run", "pipeline.yaml", "--prompts", "rows.csv", "--out", "out", *flags]
    began = time.perf_counter()
    with (log := folder / "errors.txt").open("w") as errors:
        process = subprocess.Popen(
            [sys.executable, "-m", "omnistage", *job],
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=errors,
        )
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"the job failed:\n{log.read_text()}")
    return time.perf_counter() - began, usage.ru_maxrss / MB


def check(folder: Path, rows: int) -> None:
    """Exit unless results.csv has every row, in order, with its own answer."""
    with (folder / "out/results.csv").open(encoding="utf-8-sig", newline="") as file:
        right = sum(
            (row["sku"], row["echo.value"]) == (f"{number:08}", f"a harbour, view {number}")
            for number, row in enumerate(csv.DictReader(file))
        )
    if right != rows:
        raise SystemExit(f"results.csv has {right} right rows of {rows}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 1_000_000], metavar="N")
    counts = parser.parse_args().rows
    print("| Rows | Seconds | Rows a second | Peak MB | `--resume` seconds | `--resume` peak MB |")
    print("|---|---|---|---|---|---|")
    for rows in counts:
        with tempfile.TemporaryDirectory() as name:
            lay_out(folder := Path(name), rows)
            seconds, peak = measure(folder)
            check(folder, rows)
            resume_seconds, resume_peak = measure(folder, "--resume")
            check(folder, rows)
        run = f"{seconds:.1f} | {rows / seconds:,.0f} | {peak:.0f}"
        print(f"| {rows:,} | {run} | {resume_seconds:.1f} | {resume_peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
