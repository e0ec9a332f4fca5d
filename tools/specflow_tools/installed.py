"""What a command needs of the installation: the engine, and the libraries of an extra."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

BAD_INPUT = 2
BINARY_HELP = "a `specflow` binary, in place of the installed module"


def engine_command(binary: str | os.PathLike[str] | None) -> list[str]:
    # With -P, a folder named specflow in the working directory does not hide the module.
    return [os.fspath(binary)] if binary else [sys.executable, "-P", "-m", "specflow"]


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around a command's imports, so that a missing library is named with the way to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        print(f"error: {error}: run `pip install '.[{extra}]'` in specflow's source folder", file=sys.stderr)
        sys.exit(BAD_INPUT)
