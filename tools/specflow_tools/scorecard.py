"""Scores a model beside the built-in nano with `specflow eval`, and fails if it is worse anywhere."""

import argparse
import json
import math
import shlex
import subprocess
import sys
from dataclasses import dataclass

from .files import Json
from .installed import BINARY_HELP, engine_command

REWORDED = "Kindly work out a route for the little red block."


@dataclass(frozen=True)
class Case:
    task: str
    size: str
    count: int
    flags: str = ""

    def evaluate(self, arguments: argparse.Namespace, model: str) -> Json:
        flags = {"task": self.task, "size": self.size, "count": math.ceil(self.count * arguments.share)}
        flags |= {"model": model, "device": arguments.device, "max-num-seqs": arguments.max_num_seqs}
        command = [
            *engine_command(arguments.binary),
            "eval",
            "--json",
            *(f"--{name}={value}" for name, value in flags.items()),
        ]
        done = subprocess.run([*command, *shlex.split(self.flags)], capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr.strip())
        return json.loads(done.stdout)


TWO_TASKS = ("maze", "lake")
CASES = {
    "sizes": [
        *(Case(task, size, 200) for task in TWO_TASKS for size in ("4", "8", "12")),
        *(Case(task, "16", 100) for task in TWO_TASKS),
        *(Case("room", size, 100) for size in ("8", "12", "16", "20")),
    ],
    "large": [Case("maze", "24", 24), *(Case(task, "32", 100) for task in TWO_TASKS)],
    "thin": [Case(task, size, 100) for task in (*TWO_TASKS, "room") for size in ("2x16", "16x3")],
    "unsolvable": [Case(task, size, 100, "--unsolvable 1") for task in TWO_TASKS for size in ("8", "16")],
    "reworded": [Case(task, "8", 100, f"--prompt '{REWORDED}'") for task in (*TWO_TASKS, "room")],
    "schedules": [Case(task, "8", 200, f"--schedule {name}") for name in ("linear", "fixed") for task in TWO_TASKS],
    "dense": [Case(task, "8", 200, "--schedule dense") for task in TWO_TASKS],
    "steps": [Case("maze", "8", 100, f"--steps {steps}") for steps in (1, 2, 3, 8)],
    "guidance": [Case("maze", "8", 200, f"--guidance {guidance}") for guidance in (1, 8)],
}


def right(summary: Json) -> int:
    return summary["solved"] + summary["no_path"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--groups", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--share", type=float, default=1.0, help="of each case's levels, for a quicker look")
    parser.add_argument("--binary", help=BINARY_HELP)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--max-num-seqs", type=int, default=32)
    arguments = parser.parse_args()

    print("| Levels | Flags | Count | Nano: right | GFLOP | Model: right | GFLOP |\n|---|---|---|---|---|---|---|")
    worse = 0
    for case in (case for group in arguments.groups for case in CASES[group]):
        nano, model = (case.evaluate(arguments, name) for name in ("nano", arguments.model))
        scores = " | ".join(f"{right(summary)} | {summary['mean_flops'] / 1e9:.1f}" for summary in (nano, model))
        print(f"| {case.task} {case.size} | {case.flags} | {model['count']} | {scores} |", flush=True)
        worse += right(model) < right(nano)
    sys.exit(f"worse than nano in {worse} of the cases" if worse else 0)


if __name__ == "__main__":
    main()
