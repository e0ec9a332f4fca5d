"""GRPO's rewards: the paper's, and a user's own."""

import math
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path

from specflow import Thought

from ..files import Json
from . import InputError
from .rows import Row

# Scores a reply to a row, which is given as its file has it.
Reward = Callable[[str, Json], float]


def actions_of(text: str) -> list[str]:
    """An answer counts as one action."""
    thought = Thought(text)
    plan = thought.actions if thought.plan is None else thought.plan
    return [action.lower() for action in (plan if thought.answer is None else [thought.answer])]


def prefix_reward(reply: str, row: Json) -> float:
    """The longest correct prefix of the reply's actions, over the number of those in the row's `thought`."""
    plan, expected = actions_of(reply), actions_of(row["thought"])
    if not expected:
        return float(not plan)
    matches = [action == wanted for action, wanted in zip(plan, expected, strict=False)]
    return [*matches, False].index(False) / len(expected)


def name_of(reward: Reward) -> str:
    return f"{reward.__module__}:{getattr(reward, '__qualname__', type(reward).__qualname__)}"


def load_reward(name: str | None) -> Reward:
    if name is None:
        return prefix_reward
    # Unlike `python -m`, an installed command does not look in the working directory.
    sys.path.append(str(Path.cwd()))
    try:
        reward = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load the reward {name}, which must be `module:function`: {error}") from error
    if not callable(reward):
        raise InputError(f"the reward {name} is not a function: give `module:function`")
    return reward


def score(reward: Reward, reply: str, row: Row) -> float:
    """TRL would count None or NaN as a reward of zero, and so hide a mistake in the function."""
    value = reward(reply, row.as_written)
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise InputError(f"{row.place}: the reward of the reply {reply!r} is {value!r}, and must be a finite number")
    return float(value)
