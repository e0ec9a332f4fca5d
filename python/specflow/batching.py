"""Keeps the engine full from a list of inputs, and returns their results in order."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from tqdm.auto import tqdm

from ._native import Call, Error
from .pictures import Pixels

Item = TypeVar("Item")
Result = TypeVar("Result")
Finish = Callable[[str, list[Pixels]], Result]

# Python acts on a Ctrl-C only between two waits.
WAIT_SECONDS = 0.1
# Results are taken in order, so the engine needs this many more inputs to stay busy behind one that is slow.
CALLS_PER_PLACE = 8


def first_result(calls: deque[Call | Error], finish: Finish[Result]) -> Result:
    """A call stays in `calls` alone, since a traceback that held it would keep it from being cancelled."""
    try:
        while isinstance(calls[0], Call):
            if finished := calls[0].wait(WAIT_SECONDS):
                return finish(*finished)
        raise calls[0]
    finally:
        calls.popleft()


def run_one(start: Callable[[], Call], finish: Finish[Result]) -> Result:
    return first_result(deque([start()]), finish)


def run_all(
    items: Sequence[Item], start: Callable[[Item], Call], finish: Finish[Result], places: int, return_exceptions: bool
) -> list[Result | Error]:
    calls: deque[Call | Error] = deque()
    results: list[Result | Error] = []
    try:
        # With `disable=None` there is a bar only on a terminal or in a notebook.
        for index in tqdm(range(len(items)), disable=None, leave=False):
            for item in items[index + len(calls) : index + CALLS_PER_PLACE * places]:
                try:
                    calls.append(start(item))
                except Error as error:
                    calls.append(error)
            try:
                results.append(first_result(calls, finish))
            except Error as error:
                error.add_note(f"This is input {index}. With return_exceptions=True, the others go on.")
                if not return_exceptions:
                    raise
                results.append(error)
    finally:
        calls.clear()
    return results
