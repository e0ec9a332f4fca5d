"""What the one wheel has."""

import tomllib

from engine import NANO, ROOT

from specflow_tools.training.model_folder import ModelFolder


def test_the_dev_extra_has_all_that_training_needs():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(extras["train"]) < set(extras["dev"])
    assert not [name for names in extras.values() for name in names if name.startswith("specflow")]


def test_the_built_in_models_are_on_disk():
    weights = "transformer/diffusion_pytorch_model.safetensors"
    assert (ModelFolder("nano").path / weights).read_bytes() == (NANO / weights).read_bytes()
    assert ModelFolder("qwen").manifest.start == "noise"
