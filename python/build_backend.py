"""Maturin, with the nvcc that pip has installed for the build, unless `NVCC` names another."""

import os
import sys
from pathlib import Path

from maturin import *  # noqa: F403

for nvcc in (Path(folder, "nvidia", "cu13", "bin", "nvcc") for folder in sys.path):
    if nvcc.is_file():
        os.environ.setdefault("NVCC", str(nvcc))

# Maturin warns of any backend but its own.
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
