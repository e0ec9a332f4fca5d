"""Every check and figure that needs a GPU: `pack` where cargo is, `run` where the GPU is, and `table` anywhere."""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from ..files import REPOSITORY, Json, read_json
from . import package, runner, table
from .steps import Steps, self_check

SHORT_PART_SECONDS = 470
# The emulator is this many times slower than the limits expect, even at toy sizes.
TOY_PATIENCE = 20


def run(arguments: argparse.Namespace, folder: Path) -> Json:
    has_deadline = not (arguments.long or arguments.variants or arguments.toy)
    deadline = time.monotonic() + (SHORT_PART_SECONDS if has_deadline else math.inf)
    package.unpack(arguments.archive, folder)
    os.environ["SPECFLOW_CACHE_DIR"] = str(folder / "cache")
    report: Json = {"version": 1, "is_toy": arguments.toy, "steps": []}

    def record(step: runner.Step) -> Json:
        limit = step.limit_seconds * (TOY_PATIENCE if arguments.toy else 1)
        outcome = runner.run(replace(step, limit_seconds=limit), deadline)
        print(f"{outcome['status']:8}{outcome['seconds']:7.1f} s  {step.name}  {outcome['reason'] or ''}", flush=True)
        report["steps"].append(outcome)
        # Written after every step, so that a run which is cut off keeps its results.
        arguments.out.write_text(json.dumps(report, indent=1) + "\n")
        return outcome

    diagnosis = record(self_check(folder)).get("result", {})
    if diagnosis.get("device") == "cuda":
        steps = Steps(folder, diagnosis, arguments.toy)
        short = steps.short([path.resolve() for path in arguments.levels])
        for step in steps.long() if arguments.long else steps.variants() if arguments.variants else short:
            record(step)
    return report


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tools/gpu-check", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    pack = commands.add_parser("pack", help="build the binaries into one archive")
    check = commands.add_parser("run", help="run the checks, in under 8 minutes")
    for command in (pack, check):
        command.add_argument("--archive", type=Path, default=REPOSITORY / "target" / "gpu-check.tar.xz")
    check.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="(default: %(default)s)")
    check.add_argument("--levels", type=Path, nargs="+", default=[], help="folders that nano must solve whole")
    part = check.add_mutually_exclusive_group()
    part.add_argument("--variants", action="store_true", help="time each untimed kernel against the default instead")
    part.add_argument("--long", action="store_true", help="run the second part instead; it needs 80 GB in TMPDIR")
    check.add_argument("--toy", action="store_true", help="use sizes that the emulator can run")
    commands.add_parser("table", help="print a run's results as Markdown").add_argument("report", type=Path)
    return parser


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    if arguments.command == "pack":
        package.pack(arguments.archive)
        print(f"wrote {arguments.archive}: {arguments.archive.stat().st_size / 2**20:.1f} MiB")
    elif arguments.command == "table":
        print("\n".join(table.lines(read_json(arguments.report))))
    elif not arguments.archive.is_file():
        parser.error(f"{arguments.archive} does not exist; `tools/gpu-check pack` writes it")
    elif arguments.out.exists():
        parser.error(f"{arguments.out} exists; give --out another name")
    else:
        with tempfile.TemporaryDirectory() as folder:
            steps = run(arguments, Path(folder))["steps"]
        sys.exit(any(step["status"] == "failed" for step in steps))


if __name__ == "__main__":
    main()
