"""SpecFlow inference: a vision-language model thinks in text while a flow model redraws one picture."""

from ._native import Error, Thought
from .engine import Engine
from .episode import Episode, Hop
from .results import ChatResult, EditResult, SolveResult

__all__ = ["ChatResult", "EditResult", "Engine", "Episode", "Error", "Hop", "SolveResult", "Thought"]
