"""The engine under test. SPECFLOW_BINARY names a binary other than the release build."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("SPECFLOW_BINARY", str(ROOT / "target/release/specflow"))
GOLDEN, FIXTURES, NANO = ROOT / "tests/golden", ROOT / "tests/fixtures", ROOT / "models/nano"
# These tests compare with PyTorch in f32. Every engine that they start inherits this.
os.environ["SPECFLOW_CPU_DTYPE"] = "float32"


def specflow(*arguments, stdin=None):
    """Its JSON output. An exit status of 1 only says that a level was not solved."""
    done = subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True, input=stdin)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout) if done.stdout.startswith("{") else None
