"""Times stock PyTorch, tuned PyTorch and the engine on the parts of a hop, with random weights of the same shapes."""

import argparse
import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

import diffusers
import torch
import transformers

from .files import MODELS, read_json
from .peer_controller import decode, prefill
from .peer_flow import edit, flow
from .peer_timing import Builder, PeerTimes, time_peers
from .peer_vae import vae
from .peer_workload import NEW_TOKENS, PIXELS_PER_LATENT, TEXT_TOKENS, Workload
from .reference import positive
from .stock import Runtime

TARGETS: dict[str, Builder] = {"flow": flow, "edit": edit, "decode": decode, "prefill": prefill, "vae": vae}
CONTROLLERS = {"paper": "controller", "paper-2b": "controller-2b", "paper-32b": "controller-32b"}
# What both sides compute in on each device.
PRECISIONS = {"cpu": ("f32", torch.float32), "cuda": ("bf16", torch.bfloat16)}
PIXELS_PER_TOKEN = 2 * PIXELS_PER_LATENT


def picture_side(text: str) -> int:
    if positive(text) % PIXELS_PER_TOKEN:
        raise argparse.ArgumentTypeError(f"must be a multiple of {PIXELS_PER_TOKEN}")
    return int(text)


def time_peers_apart(arguments: argparse.Namespace, target: str, workload: Workload) -> PeerTimes:
    """A process of their own gives the whole GPU back when it ends, and takes a broken CUDA context with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(time_peers, TARGETS[target], workload, arguments.runs, arguments.tuned).result()
        except BrokenExecutor:
            print(f"PyTorch's process died on {target}", file=sys.stderr)
            return PeerTimes()


def time_engine(arguments: argparse.Namespace, target: str, workload: Workload) -> float | None:
    model = {"model": arguments.model.resolve()} if arguments.model else {"shape": arguments.shape}
    sizes = {"width": workload.width, "height": workload.height, "batch": workload.batch}
    tokens = {"text-tokens": TEXT_TOKENS, "new-tokens": NEW_TOKENS}
    precision = {"dtype": str(workload.runtime.dtype).removeprefix("torch.")}
    options = {**model, **sizes, **tokens, **precision, "device": arguments.device, "runs": arguments.runs}
    command = [arguments.binary.resolve(), "bench", target, "--json"]
    command += [f"--{name}={value}" for name, value in options.items()]
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    return json.loads(run.stdout)["figures"][0]["median"] if run.returncode == 0 else None


def compare(arguments: argparse.Namespace, target: str, workload: Workload) -> bool:
    """Prints a row of the table, and says whether every side has its figure."""
    peers = time_peers_apart(arguments, target, workload)
    ours = time_engine(arguments, target, workload)
    sides = [peers.stock, peers.tuned, ours] if arguments.tuned else [peers.stock, ours]
    cells = ["FAILED" if side is None else f"{side:.2f}" for side in sides]
    # Against stock alone, a failure of the tuned peer would flatter the engine.
    complete = None not in sides
    cells.append(f"{min(filter(None, sides[:-1])) / ours:.2f}" if complete and ours else "")
    if arguments.tuned:
        cells.append("" if peers.tuned_error is None else f"{peers.tuned_error:.1e}")
    print("|", " | ".join([target, *cells]), "|", flush=True)
    return complete


def print_heading(arguments: argparse.Namespace, workload: Workload) -> None:
    machine = torch.cuda.get_device_name() if arguments.device == "cuda" else "the CPU"
    versions = ", ".join(f"{library.__name__} {library.__version__}" for library in (torch, diffusers, transformers))
    print(f"{arguments.model or arguments.shape} at {workload.width} x {workload.height}, batch {workload.batch}")
    print(f"Median of {arguments.runs} runs on {machine}, with {versions}\n")
    sides = ["Stock", "Tuned", "specflow"] if arguments.tuned else ["Stock", "specflow"]
    columns = ["Target", *(f"{side}, {PRECISIONS[arguments.device][0]} (ms)" for side in sides)]
    columns += ["Faster peer / specflow", *(["Tuned's error"] if arguments.tuned else [])]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|", flush=True)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, help="a release build of specflow")
    parser.add_argument("--targets", choices=TARGETS, nargs="+", default=list(TARGETS), help="(default: all)")
    parser.add_argument("--width", type=picture_side, default=1024, help="of the picture (default: 1024)")
    parser.add_argument("--height", type=picture_side, help="of the picture (default: the width)")
    parser.add_argument("--batch", type=positive, default=1, help="jobs at once (default: 1)")
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--shape", choices=CONTROLLERS, default="paper", help="(default: paper)")
    model.add_argument("--model", type=Path, metavar="DIR", help="a folder of configs laid out like models/paper")
    parser.add_argument("--no-tuned", dest="tuned", action="store_false", help="leave out the peer that compiles")
    parser.add_argument("--runs", type=positive, default=5, help="timed runs after the warm-up (default: 5)")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=PRECISIONS, default=device, help="(default: cuda if there is a GPU)")
    return parser


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} does not exist")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if arguments.device == "cpu" and not arguments.model:
        parser.error("the paper's shapes need a GPU; on the CPU, give --model a folder of small configs")
    folder = arguments.model or MODELS / "paper"
    try:
        manifest = read_json(folder / "specflow.json")
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the model in {folder}: {error}")
    if not arguments.model:
        manifest["controller"] = CONTROLLERS[arguments.shape]
    runtime = Runtime(arguments.device, PRECISIONS[arguments.device][1])
    size = arguments.width, arguments.height or arguments.width
    workload = Workload(runtime, folder, manifest, *size, arguments.batch)

    print_heading(arguments, workload)
    completions = [compare(arguments, target, workload) for target in arguments.targets]
    if not all(completions):
        sys.exit("a side failed; its error is above")


if __name__ == "__main__":
    main()
