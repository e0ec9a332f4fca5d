"""GRPO's own reward, and a user's."""

import json
import math

import pytest
import torch
from engine import GOLDEN
from toys import assert_refused, curves, train

from specflow_tools.stock import load_processor
from specflow_tools.training import InputError, api
from specflow_tools.training.grpo import example
from specflow_tools.training.model_folder import ModelFolder
from specflow_tools.training.preprocessor import Preprocessor
from specflow_tools.training.rewards import prefix_reward
from specflow_tools.training.rows import Row

# With a reward of one's own, a row needs no thought.
ROW = {"before": str(GOLDEN / "lake4.png"), "task": "lake", "query": "Go.", "place": "Oslo", "worth": 0.25}
LINE = "grpo --steps 1 --batch-size 1 --rollouts 2 --log-every 1"


@pytest.mark.parametrize(
    ("reply", "share"),
    [
        ("ACTION_PLAN: R, R, D, pick", 1),
        ("ACTION_PLAN: R R U pick", 0.5),
        ("ACTION_PLAN: D R D pick", 0),
        ("R R", 0),
        ("**ACTION_PLAN:** R", 0.25),
        ("- action plan: `R R`", 0.5),
    ],
)
def test_the_reward_is_the_longest_correct_prefix_as_the_engine_reads_it(reply, share):
    assert prefix_reward(reply, {"thought": "ACTION_PLAN: R R D pick"}) == share


def test_trl_is_given_the_engines_prompt():
    model = ModelFolder("nano")
    preprocessor, processor = (
        Preprocessor(model, model.manifest, "controller"),
        load_processor(model.part("controller")),
    )
    row = Row(**ROW, trace=["GUIDE: Search from the goal."], folder=GOLDEN)
    given = example(row, preprocessor, [])
    text = processor.apply_chat_template(given["prompt"], tokenize=False, add_generation_prompt=True)
    stock = processor(text=[text], images=[given["image"]], return_tensors="pt")
    own, _ = preprocessor.collate([preprocessor.controller_prompt(row, [preprocessor.workspace(row, "before")])])
    assert all(torch.equal(stock[name], own[name]) for name in ("input_ids", "pixel_values"))


def options(folder):
    (folder / "hops.jsonl").write_text(json.dumps(ROW))
    return api.Grpo(model="nano", out=folder / "out", data=folder, steps=1, batch_size=1, rollouts=2, log_every=1)


def test_a_function_gets_each_reply_and_its_row(tmp_path):
    calls = []

    def worth(reply, row):
        calls.append((reply, row))
        return row["worth"]

    api.train(options(tmp_path), reward=worth)
    assert len(calls) == 2 and all(reply.startswith("GUIDE:") and row == ROW for reply, row in calls)
    assert curves(tmp_path / "out")[0]["reward"] == 0.25
    with pytest.raises(InputError, match=r"reward was .*worth"):
        api.train(options(tmp_path), reward=lambda reply, row: 1)


@pytest.mark.parametrize("value", [None, math.nan])
def test_a_reward_must_be_a_number(value, tmp_path):
    with pytest.raises(InputError, match=r"line 1: the reward .* finite number"):
        api.train(options(tmp_path), reward=lambda reply, row: value)


def test_the_flag_names_a_function_in_the_working_directory(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_rewards.py").write_text("def half(reply, row):\n    return row['task'] == 'lake' and 0.5\n")
    monkeypatch.chdir(tmp_path)
    line = f"{LINE} --task lake --size 3 --reward"
    assert train(f"{line} my_rewards:half", "nano", tmp_path / "out")[0]["reward"] == 0.5
    for name in ("my_rewards:missing", "missing:half", "my_rewards", "my rewards"):
        assert_refused(capsys, f"{line} '{name}'", "nano", tmp_path / "other", name, "module:function")
