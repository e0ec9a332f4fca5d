"""The binaries that the checks run, in one archive, so that the machine with the GPU needs no cargo."""

import json
import lzma
import subprocess
import tarfile
import tempfile
from pathlib import Path

from ..files import REPOSITORY

SUITES = ("ops", "engine", "parity")
# Each binary embeds nano. With a window longer than a binary, the archive holds those weights once.
COMPRESSION = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 64 << 20}]


def build() -> dict[str, str]:
    """Returns the path of `specflow` and of each suite."""
    command = ["cargo", "test", "--release", "--locked", "--no-run", "--message-format=json-render-diagnostics"]
    command += [f"--test={suite}" for suite in SUITES]
    output = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout
    messages = [json.loads(line) for line in output.splitlines()]
    return {message["target"]["name"]: message["executable"] for message in messages if message.get("executable")}


def pack(archive: Path) -> None:
    binaries = build()
    archive.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        lzma.open(archive, "wb", filters=COMPRESSION) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for name, path in binaries.items():
            subprocess.run(["strip", "-o", Path(folder, name), path], check=True)
            tar.add(Path(folder, name), name)


def unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
