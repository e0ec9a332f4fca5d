"""Small models to train, and ways to train them and to look at the result."""

import json
import shlex
import shutil

import pytest
import torch
from engine import FIXTURES, NANO, ROOT

from specflow_tools.files import read_json, write_json
from specflow_tools.training.__main__ import main, parse
from specflow_tools.training.controller import ControllerTask
from specflow_tools.training.flow import FlowTask
from specflow_tools.training.loop import Loop
from specflow_tools.training.options import Flow
from specflow_tools.training.run import Run


def change(file, **fields):
    write_json(file, read_json(file) | fields)


def toy(folder, part, **settings):
    """Nano, with a far smaller config and no weights for one part."""
    shutil.copytree(NANO, folder)
    change(folder / "specflow.json", **settings)
    config = read_json(folder / part / "config.json")
    if part == "transformer":
        config |= {"num_layers": 2, "num_attention_heads": 2}
    else:
        config["text_config"] |= {"num_hidden_layers": 2}
        config["vision_config"] |= {"depth": 2, "deepstack_visual_indexes": [0]}
    write_json(folder / part / "config.json", config)
    next((folder / part).glob("*.safetensors")).unlink()
    return folder


def small_qwen(folder, **settings):
    """The built-in `qwen`, on the random fixtures. A level of side 4 becomes a latent of 8 x 8."""
    parts = ["transformer", "text_encoder", "processor", "vae", "scheduler"]
    fields = {part: str(FIXTURES / "edit" / part) for part in parts} | {"controller": str(FIXTURES / "qwen3-vl")}
    fields |= {"workspace_area": 64 * 64, "encoder_area": 64 * 64, "view_area": 32 * 32, "steps": 3}
    prompts = {"lake": "Find a path to the goal."}
    fields |= {"prompts": prompts, "image_prompts": {"lake": "Draw the path."}, "max_thought_tokens": 8}
    write_json(folder / "specflow.json", read_json(ROOT / "models/qwen/specflow.json") | fields | settings)
    return folder


def arguments(line, model, out):
    return [*shlex.split(line), *map(str, ["--model", model, "--out", out, "--workers", 0])]


def train(line, model, out):
    main(arguments(line, model, out))
    return curves(out)


def curves(out):
    return [json.loads(line) for line in (out / "training/curves.jsonl").read_text().splitlines()]


def assert_refused(capsys, line, model, out, *causes):
    with pytest.raises(SystemExit) as exit:
        train(line, model, out)
    message = capsys.readouterr().err
    assert exit.value.code == 2 and all(cause in message for cause in causes), message


def trainer(line, model, out, trained=True):
    """The trainer's own networks in f32, from the run's checkpoint or as they began. It reads no exported file."""
    options = parse(arguments(line, model, out))
    run = Run(options)
    run.bf16, run.runtime = False, type(run.runtime)()
    task = FlowTask(run, options) if isinstance(options, Flow) else ControllerTask(run, options)
    if trained:
        assert Loop(run, task).step == run.steps
    if not options.is_lora:
        for parameter in task.parameters():
            parameter.data = parameter.data.bfloat16().float()
    return task.requires_grad_(False)


def distance(found, expected):
    return torch.dist(found, expected).item()
