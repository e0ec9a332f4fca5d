"""The tutorial's own blocks, at a small size, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

from engine import ROOT
from PIL import Image


def test_the_tutorial_runs(tmp_path):
    text = (ROOT / "docs/tutorial.md").read_text()
    for name, code in re.findall(r"Save this as `(.+?)`.*?```python\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(code)
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    for size, smaller in {r"make_data.py \d+": "make_data.py 80", r"--steps \d+": "--steps 3"}.items():
        script, count = re.subn(size, smaller, script)
        assert count
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = subprocess.check_output(
        ["bash", "-euc", script], cwd=tmp_path, env=os.environ | {"PATH": path}, text=True
    )
    assert len(re.findall(r"^accuracy +\d/4 ", printed, re.MULTILINE)) == 2 and "the right answer is" in printed
    assert Image.open(tmp_path / "film-strip.png").width >= 32
