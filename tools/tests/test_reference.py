"""The reference loop reads specflow.json as the engine does."""

import json
import shutil

import pytest
import torch
from engine import GOLDEN, NANO, specflow
from safetensors.torch import load_file

from specflow_tools.episode import Model
from specflow_tools.pictures import read_picture
from specflow_tools.stock import Runtime


def nano_with(folder, **fields):
    manifest = json.loads((shutil.copytree(NANO, folder) / "specflow.json").read_text()) | fields
    (folder / "specflow.json").write_text(json.dumps(manifest))
    return manifest


@torch.inference_mode()
def test_the_negative_prompt_and_the_skipped_tokens_count(tmp_path):
    model, out = tmp_path / "model", tmp_path / "out"
    manifest = nano_with(model, negative_prompt=" Draw L L.", condition_skip=1, max_hops=2)
    specflow("solve", GOLDEN / "lake4.txt", "--model", model, "--max-hops=2", "--device=cpu", "--out", out)
    hops = Model.load(Runtime(), model).hops(read_picture(GOLDEN / "lake4.png"), manifest["prompts"]["lake"])
    expected = load_file(out / "workspaces.safetensors")["workspace.1"]
    torch.testing.assert_close(next(hops).drawn, expected, atol=1e-3, rtol=0)


def test_a_setting_that_it_lacks_is_refused(tmp_path):
    nano_with(tmp_path / "model", shift=3)
    with pytest.raises(ValueError, match="does not implement shift"):
        Model.load(Runtime(), tmp_path / "model")
