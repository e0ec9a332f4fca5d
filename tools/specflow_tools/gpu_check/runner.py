"""Runs steps under time limits, and records what became of each."""

import contextlib
import json
import os
import shlex
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..files import REPOSITORY, Json

KEPT_CHARACTERS = 4000


@dataclass(frozen=True)
class Step:
    name: str
    limit_seconds: int
    command: Sequence[str | Path]
    # Given the standard output of a command that has succeeded, it says what is wrong all the same.
    flaw: Callable[[str], str | None] = lambda _output: None
    environment: dict[str, str] = field(default_factory=dict)
    # Why it cannot run on this machine.
    obstacle: str | None = None
    samples_utilisation: bool = False


@contextlib.contextmanager
def utilisation(record: Json) -> Iterator[None]:
    """The share of the time in which a kernel runs, from the first sample that shows one to the last."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(query, stdout=log) as sampler:
        try:
            yield
        finally:
            sampler.terminate()
        sampler.wait()
        log.seek(0)
        samples = [int(word) for word in log.read().split() if word.isdigit()]
    busy = [index for index, percent in enumerate(samples) if percent]
    record["busy_share"] = statistics.mean(samples[busy[0] : busy[-1] + 1]) / 100 if busy else 0


def execute(step: Step, limit: float) -> Json:
    options: Json = {"cwd": REPOSITORY, "env": os.environ | step.environment, "text": True, "errors": "replace"}
    pipes: Json = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # In a session of its own, a step can be killed together with its children, which may hold the GPU.
    with subprocess.Popen(step.command, start_new_session=True, **options, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=limit)
            flaw = f"exit status {process.returncode}" if process.returncode else step.flaw(output)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            (output, errors), flaw = process.communicate(), f"no end after {limit:.0f} s"
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    record: Json = {"status": "failed" if flaw else "passed", "reason": flaw, "stderr": errors[-KEPT_CHARACTERS:]}
    try:
        return record | {"result": json.loads(output)}
    except ValueError:
        return record | {"stdout": output[-KEPT_CHARACTERS:]}


def run(step: Step, deadline: float) -> Json:
    began = time.monotonic()
    record: Json = {"name": step.name, "command": shlex.join(map(str, step.command))}
    if obstacle := step.obstacle or (deadline - began < 1 and "the time is up"):
        return record | {"status": "skipped", "reason": obstacle, "seconds": 0}
    with utilisation(record) if step.samples_utilisation else contextlib.nullcontext():
        record |= execute(step, min(step.limit_seconds, deadline - began))
    return record | {"seconds": round(time.monotonic() - began, 1)}
