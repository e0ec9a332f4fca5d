#!/usr/bin/env python3
"""Stands in for the engine as `specflow-train --binary`, and favours the hops that random samples teach too rarely.

It needs `specflow` on PATH.
"""

import base64
import json
import os
import subprocess
import sys
from io import BytesIO
from itertools import product
from random import Random
from typing import Any

from PIL import Image

Row = dict[str, Any]
# Both are in pixels, and a cell is its top left corner.
Cell = tuple[int, int]
Box = tuple[int, int, int, int]

# The engine samples this many rows for each one that is kept.
CANDIDATES = 6
LONG_TRACE_SHARE = 0.15
LONG_TRACE_ROWS = 3
# A maze of side 32 can take this many hops to search and to walk.
MOST_SEARCHES, MOST_WALKS = 90, 140
# Of the controller's batches, those that are made of twins.
TWIN_SHARE = float(os.environ.get("TWIN_SHARE", "0"))
# Some twins then have the agent in their only gap, where it is easily taken for a barrier.
AGENT_IN_GAP = "AGENT_IN_GAP" in os.environ

TILE, STRIP = 8, 2
FLOOR, WALL, HOLE, AGENT = (240, 240, 240), (25, 25, 25), (20, 50, 130), (225, 20, 20)
SEARCH = "GUIDE: Search from the goal.\nDETAIL: low"


def flow_weight(row: Row) -> float:
    """The agent with the printer is one pale cell in the low band, which a search easily paints over."""
    if row["task"] != "room":
        return 1
    if "table" in row["guide"]:
        return 5
    return 1.5 if any("Pick" in text for text in [*row["trace"], row["guide"]]) else 0.3


def controller_weight(row: Row) -> float:
    """Only a search that has begun can be mistaken for one that has ended."""
    return 2 if row["trace"] and ("Search" in row["thought"] or "ANSWER" in row["thought"]) else 1


def lengthened(row: Row, searches: int, walks: int, dice: Random) -> Row:
    """A thought follows from its picture, so a small level can have the trace of a large one at far less cost."""
    trace = row["trace"]
    first_walk = next((hop for hop, thought in enumerate(trace) if "Draw" in thought), None)
    if first_walk is not None:
        moves = (" ".join(dice.choices("UDLR", k=4)) for _ in range(walks))
        made_up = [f"GUIDE: Draw {each}.\nA_PREFIX: {each}\nDETAIL: low" for each in moves]
        trace = trace[:first_walk] + made_up + trace[first_walk:]
    return row | {"trace": trace[:1] * searches + trace}


def inside(cell: Cell, margin: int = 0) -> Box:
    x, y = cell
    return x + STRIP + margin, y + STRIP + margin, x + TILE - margin, y + TILE - margin


def barriers(picture: Image.Image) -> list[tuple[Box, Cell]]:
    """The walls and holes that keep the arrows from spreading, each with the cell that they would reach next."""
    cells = product(range(0, picture.width, TILE), range(0, picture.height, TILE))
    colours = {cell: picture.getpixel(inside(cell)[:2]) for cell in cells}
    reached = {cell for cell, colour in colours.items() if colour not in (FLOOR, HOLE)}
    found = []
    for cell, colour in colours.items():
        x, y = cell
        if colour == HOLE and reached & {(x - TILE, y), (x + TILE, y), (x, y - TILE), (x, y + TILE)}:
            found.append((inside(cell), cell))
        above, left = (x + STRIP, y, x + TILE, y + STRIP), (x, y + STRIP, x + STRIP, y + TILE)
        for other, box in (((x, y - TILE), above), ((x - TILE, y), left)):
            if other in colours and (cell in reached) != (other in reached) and picture.getpixel(box[:2]) == WALL:
                found.append((box, other if cell in reached else cell))
    return found


def move_agent(picture: Image.Image, target: Cell) -> None:
    for cell in product(range(0, picture.width, TILE), range(0, picture.height, TILE)):
        if picture.getpixel(inside(cell, 1)[:2]) == AGENT:
            picture.paste(FLOOR, inside(cell))
    picture.paste(AGENT, inside(target, 1))


def opened(row: Row, dice: Random) -> Row:
    """The twin of a row that gives up. Only a few gaps tell them apart, so nothing else can predict the answer."""
    pictures = {role: Image.open(BytesIO(base64.b64decode(row[role].split(",")[1]))) for role in ("first", "before")}
    choices = barriers(pictures["before"])
    gaps = dice.sample(choices, dice.choice([1, dice.randint(1, len(choices))]))
    moves_agent = AGENT_IN_GAP and len(gaps) == 1 and dice.random() < 0.5
    twin = row | {"thought": SEARCH, "previous": None}
    for role, picture in pictures.items():
        for box, cell in gaps:
            picture.paste(FLOOR, box)
            if moves_agent:
                move_agent(picture, cell)
        picture.save(file := BytesIO(), "PNG", compress_level=0)
        twin[role] = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return twin


def main() -> None:
    flags = dict(flag.split("=", 1) for flag in sys.argv[1:] if "=" in flag)
    count, dice, is_flow = int(flags["--count"]), Random(flags["--seed"]), flags["--sample"] == "flow"
    others = [flag for flag in sys.argv[1:] if not flag.startswith("--count=")]
    done = subprocess.run(["specflow", *others, f"--count={count * CANDIDATES}"], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    weight = flow_weight if is_flow else controller_weight
    rows = sorted(map(json.loads, done.stdout.splitlines()), key=lambda row: dice.expovariate(weight(row)))
    if not is_flow and dice.random() < LONG_TRACE_SHARE:
        searches, walks = dice.randrange(MOST_SEARCHES), dice.randrange(MOST_WALKS)
        walking = sorted(rows, key=lambda row: not any("Draw" in thought for thought in row["trace"]))
        chosen = [*walking[: LONG_TRACE_ROWS - 1], rows[-1]]
        rows = [lengthened(row, searches, walks, dice) for row in chosen]
    elif not is_flow and dice.random() < TWIN_SHARE:
        closed = [row for row in rows if "ANSWER" in row["thought"]][: count // 2]
        rest = [row for row in rows if "ANSWER" not in row["thought"]]
        rows = [each for row in closed for each in (row, opened(row, dice))] + rest
    for row in rows[:count]:
        print(json.dumps(row))


if __name__ == "__main__":
    main()
