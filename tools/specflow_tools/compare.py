"""Times the engine against the stock libraries on the same mazes, in turns, so that both meet the same load."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from .episode import Model
from .files import Json, read_json
from .installed import BINARY_HELP, engine_command
from .mazes import depth_first_maze
from .pictures import read_picture
from .reference import add_timing_options, load_model, positive, timed_episode


def solve_with_engine(arguments: argparse.Namespace, *words: str | Path) -> Json:
    options = ["--json", "--device", arguments.device, "--model", arguments.model]
    # The reference is in f32 on the CPU, and the two must write the same thoughts.
    options += ["--dtype", "float32"] * (arguments.device == "cpu")
    command = [*engine_command(arguments.binary), "solve", *map(str, words), *options]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    # An unsolved maze still has a report, whatever the exit status.
    if not run.stdout:
        sys.exit(f"the engine failed: {run.stderr.strip()}")
    return json.loads(run.stdout)


def compare(arguments: argparse.Namespace, peer: Model, size: int, folder: Path) -> bool:
    """Prints a row of the table, and says whether the thoughts were equal in every run."""
    maze = folder / "maze.txt"
    maze.write_text(depth_first_maze(size, arguments.seed))
    first = solve_with_engine(arguments, maze, "--out", folder, "--overwrite")
    picture = read_picture(folder / "hop-000.png")
    query = read_json(arguments.model / "specflow.json")["prompts"]["maze"]
    # The engine limits the hops by the size of the level.
    peer = replace(peer, settings=replace(peer.settings, max_hops=first["settings"]["max_hops"]))
    timed_episode(peer, picture, query)

    engine_seconds, peer_seconds, equal = [], [], True
    for _ in range(arguments.repeat):
        report = solve_with_engine(arguments, maze)
        thoughts, seconds = timed_episode(peer, picture, query)
        engine_seconds.append(report["seconds"]["total"])
        peer_seconds.append(seconds)
        equal &= thoughts == report["thoughts"]
    ours, theirs = statistics.median(engine_seconds), statistics.median(peer_seconds)
    cells = [f"{size} x {size}", str(first["hops"]), f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}"]
    print("|", " | ".join([*cells, "equal" if equal else "DIFFERENT"]), "|", flush=True)
    return equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help=BINARY_HELP)
    parser.add_argument("--sizes", type=positive, nargs="+", default=[4, 8, 16], help="cells a side (default: 4 8 16)")
    parser.add_argument("--seed", type=int, default=0, help="of the mazes")
    add_timing_options(parser)
    arguments = parser.parse_args()
    if arguments.binary and not arguments.binary.is_file():
        parser.error(f"{arguments.binary} does not exist")
    if min(arguments.sizes) < 2:
        parser.error("a maze needs at least 2 cells a side")
    arguments.binary = arguments.binary and arguments.binary.resolve()
    peer = load_model(arguments)

    print(
        f"Median of {arguments.repeat} episodes on {arguments.device}, PyTorch on {torch.get_num_threads()} threads\n"
    )
    print("| Maze | Hops | specflow (s) | PyTorch (s) | Ratio | Thoughts |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        agreements = [compare(arguments, peer, size, Path(folder)) for size in arguments.sizes]
    if not all(agreements):
        sys.exit("the thoughts differ, so the two did not do the same work")


if __name__ == "__main__":
    main()
