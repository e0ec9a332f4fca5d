"""The throughput of a shuffled batch of edits with three adapters, as a share of that with one."""

import argparse
import json
import random
import subprocess
import time
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import save_file

RANK = 32
NAMES = ("a", "b", "c")
# One adapter's rate is steady, so this many rows tell it.
STEADY_ROWS = 24


def write_adapter(transformer: Path, file: Path, seed: int) -> None:
    """It has a random pair for every matrix of the blocks, as published LoRAs do."""
    generator, factors = np.random.default_rng(seed), {}
    for shard in transformer.glob("*.safetensors"):
        with safe_open(shard, "numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                shape = tensors.get_slice(name).get_shape()
                if name.startswith("transformer_blocks.") and len(shape) == 2:
                    for side, size in (("A", (RANK, shape[1])), ("B", (shape[0], RANK))):
                        values = generator.standard_normal(size, np.float32) / 100
                        factors[name.replace(".weight", f".lora_{side}.weight")] = values.astype(np.float16)
    save_file(factors, file)


def rows_per_second(command: list[str], rows: Path, names: list[str]) -> float:
    """Loading is left out. Every row has a picture and a prompt of its own."""
    with rows.open("w") as file:
        for number, name in enumerate(names):
            Image.new("RGB", (64, 64), (number % 256, number // 256, 0)).save(rows.with_name(f"{number}.png"))
            row = {"custom_id": number, "image": f"{number}.png", "prompt": str(number), "lora": name}
            print(json.dumps(row | {"output": f"{number}.png"}), file=file)
    with subprocess.Popen([*command, "-i", rows, "-o", "-"], stdout=subprocess.PIPE) as job:
        times = [time.monotonic() for _ in job.stdout or []]
    if job.returncode:
        raise SystemExit(f"the batch exited with status {job.returncode}")
    # Rows that share passes end together, so the clock starts with the last of the first group.
    gaps = np.diff(times)
    after_first_group = gaps[np.argmax(gaps >= gaps.mean()) :]
    return float(1 / after_first_group.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", required=True)
    parser.add_argument("--pipeline", type=Path, required=True, help="a folder of Qwen-Image-Edit")
    parser.add_argument("--folder", type=Path, required=True, help="for the adapters, the rows and the pictures")
    parser.add_argument("--rows", type=int, default=384)
    arguments, flags = parser.parse_known_args()
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(NAMES):
        write_adapter(arguments.pipeline / "transformer", folder / f"{name}.safetensors", seed)
    command = [
        arguments.binary,
        "batch",
        f"--model={arguments.pipeline}",
        f"--out={folder / 'out'}",
        "--steps=4",
        *flags,
    ]
    command += [f"--lora-modules={name}={folder / name}.safetensors" for name in NAMES]
    rows = folder / "rows.jsonl"
    one = rows_per_second(command, rows, [NAMES[0]] * min(arguments.rows, STEADY_ROWS))
    three = rows_per_second(command, rows, random.Random(0).choices(NAMES, k=arguments.rows))
    print(
        json.dumps({"one_adapter_rows_per_second": one, "three_adapters_rows_per_second": three, "share": three / one})
    )


if __name__ == "__main__":
    main()
