"""One long-lived `specflow batch` process, fed through pipes. It is a process so that a crash loses no worker."""

import contextlib
import json
import subprocess
import threading
from collections.abc import Sequence
from typing import IO, Any

from .installed import engine_command

ATTEMPTS = 3


class EngineLostError(RuntimeError):
    pass


class Engine:
    def __init__(self, binary: str | None, flags: Sequence[str]) -> None:
        self.command = [*engine_command(binary), "batch", "--input", "-", "--output", "-", *flags]
        self.start()

    def start(self) -> None:
        # It ends with its input, so it does not outlive this process for long.
        self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.lines_sent = 0

    def run(self, rows: Sequence[bytes]) -> list[dict[str, Any]]:
        """Returns a result for each row, in their order. A row is one line that is not blank."""
        for _ in range(ATTEMPTS - 1):
            try:
                return self.exchange(rows)
            except EngineLostError:
                self.start()
        return self.exchange(rows)

    def exchange(self, rows: Sequence[bytes]) -> list[dict[str, Any]]:
        assert self.process.stdin and self.process.stdout
        # The engine reads only as fast as its results are taken, so one thread for both would block.
        threading.Thread(target=send, args=(self.process.stdin, rows), daemon=True).start()
        by_line = {}
        for _ in rows:
            line = self.process.stdout.readline()
            if not line.endswith(b"\n"):
                raise EngineLostError(f"{self.command} exited with status {self.process.wait()}; see the worker's log")
            result = json.loads(line)
            by_line[result.pop("line")] = result
        first, self.lines_sent = self.lines_sent + 1, self.lines_sent + len(rows)
        return [by_line[first + index] for index in range(len(rows))]


def send(pipe: IO[bytes], rows: Sequence[bytes]) -> None:
    # The reader reports an engine that has gone.
    with contextlib.suppress(BrokenPipeError):
        pipe.writelines(row + b"\n" for row in rows)
        pipe.flush()
