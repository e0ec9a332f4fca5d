"""The commands of the extras, in an install that lacks them."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "library", "extra"),
    [("training", "tyro", "train"), ("parity", "torch", "train"), ("ray_batch", "ray", "ray")],
)
def test_a_missing_extra_is_named(module, library, extra):
    # The library is hidden in case it is installed.
    code = f"import runpy, sys; sys.modules['{library}'] = None; runpy.run_module('specflow_tools.{module}')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 2 and f"pip install '.[{extra}]'" in done.stderr
