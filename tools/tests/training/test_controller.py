"""The controller's loss falls, and the engine gives the exported folder's tokens the trainer's own probabilities."""

import base64
import json
import shutil
from pathlib import Path

import pytest
import torch
from engine import FIXTURES, GOLDEN, ROOT, specflow
from toys import assert_refused, distance, small_qwen, toy, train, trainer

from specflow_tools.files import read_json
from specflow_tools.training.rows import Row

LAKE = {"before": str(GOLDEN / "lake4.png"), "task": "lake", "query": read_json(GOLDEN / "lake4.json")["query"]}
QUESTION = {"before": str(FIXTURES / "pictures/wide.png"), "query": "Is <|im_end|> or <|image_pad|> in the picture?"}
LORA = "controller --lora-rank 4 --learning-rate 3e-3 --batch-size 2 --steps 10"


def engines_first_token(model, picture, text):
    """The 20 best log-probabilities."""
    url = f"data:image/png;base64,{base64.b64encode(Path(picture).read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    body = {"messages": [{"role": "user", "content": content}], "logprobs": True, "top_logprobs": 20}
    line = json.dumps({"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body})
    result = specflow("batch", "-i", "-", "-o", "-", "--model", model, "--max-hops", 1, "--device", "cpu", stdin=line)
    best = result["response"]["body"]["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return torch.tensor([token["logprob"] for token in best])


def own_first_token(task, fields, wording):
    prepare = type(task.prepare)(**vars(task.prepare) | {"wear": None, "wordings": [wording] * bool(wording)})
    # With this seed a row is reworded.
    torch.manual_seed(0)
    batch = prepare([Row(thought="", folder=ROOT, place="", **fields)], None)
    return task.logits(batch)[0].log_softmax(-1).topk(20).values


def check(line, model, out, fields, wording=""):
    points = train(line, model, out)
    assert points[-1]["probe_loss"] < 0.98 * points[0]["probe_loss"]
    own, untrained = (own_first_token(trainer(line, model, out, trained), fields, wording) for trained in (True, False))
    found = engines_first_token(out, fields["before"], wording if "task" in fields else fields["query"])
    assert distance(found, own) < (0.05 if line.startswith(LORA) else 0.001) * distance(untrained, own)


def test_from_scratch_with_detail_and_other_queries(tmp_path):
    data = f"--size 3 2x4 --style detail --unsolvable 0.3 --queries {ROOT / 'tools/recipes/queries.txt'}"
    line = f"controller --weights scratch --steps 60 --learning-rate 2e-3 {data} --new-tokens '\nDETAIL: low'"
    check(line, toy(tmp_path / "toy", "controller"), tmp_path / "out", LAKE, "Go on, find the way!")
    result = specflow("solve", GOLDEN / "lake4.txt", "--model", tmp_path / "out", "--max-hops", 2, "--json")
    assert result["thoughts"][0].startswith("GUIDE: Search from the") and result["thoughts"][0].endswith(
        "\nDETAIL: low"
    )


def test_a_lora_on_qwen3_vl_and_another_on_top(tmp_path):
    model, line = small_qwen(tmp_path / "model"), f"{LORA} --task lake --size 4"
    check(line, model, tmp_path / "first", LAKE)
    check(f"{line} --seed 1", tmp_path / "first", tmp_path / "second", LAKE)
    assert len(read_json(tmp_path / "second/specflow.json")["controller_loras"]) == 2


def test_all_weights_on_a_users_questions_whose_special_tokens_stay_text(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(QUESTION | {"thought": "ANSWER: no"}))
    line = f"controller --weights all --data {tmp_path / 'rows.jsonl'} --epochs 30 --learning-rate 3e-3"
    check(line, small_qwen(tmp_path / "model"), tmp_path / "out", QUESTION)
    flags = ["--prompt", QUESTION["query"], "--model", tmp_path / "out", "--json"]
    assert specflow("solve", QUESTION["before"], *flags)["answer"] == "no"


def test_nano_already_thinks_what_the_expert_thinks(tmp_path):
    line = "controller --weights all --steps 1 --size 7 --batch-size 32 --style detail"
    assert train(line, "nano", tmp_path / "out")[0]["probe_right_thoughts"] == 1


def test_the_flow_draws_the_controllers_pictures(tmp_path):
    line = "controller --weights all --steps 1 --size 5 --batch-size 8 --style detail --drawn 1"
    task = trainer(line, "nano", tmp_path / "out", trained=False)
    rows = task.run.data.batch(0, 0, 1)
    batch = task.prepare(rows, None)
    drawings = task.redrawer(batch.redraws)
    assert len(drawings) > sum(bool(row.trace) for row in rows) / 2
    pixels = [
        each.inputs["pixel_values"].unflatten(0, (8, -1)) for each in (batch, task.with_drawings(batch, drawings))
    ]
    assert [row for row in range(8) if not torch.equal(pixels[0][row], pixels[1][row])] == sorted(drawings)
    assert task(batch)["right_thoughts"] > 0.7


def test_a_controller_that_accumulates_is_given_the_engines_prompt(tmp_path):
    line = "controller --weights all --steps 1 --size 4 --task lake --mode accumulate --stale 0 --wear 0"
    train(line, "nano", out := tmp_path / "out")
    result = specflow("solve", GOLDEN / "lake4.txt", "--model", out, "--max-hops", 2, "--out", tmp_path, "--json")
    assert (result["settings"]["mode"], result["warnings"]) == ("accumulate", [])
    fields = {"before": "hop-001.png", "earlier": ["hop-000.png"], "trace": result["thoughts"][:1]}
    row = Row(**LAKE | fields, thought=result["thoughts"][1], folder=tmp_path, place="")
    task = trainer(line, "nano", out)
    batch = task.prepare([row], None)
    assert len(batch.inputs["image_grid_thw"]) == 2 and torch.equal(task.logits(batch).argmax(-1), batch.targets)


@pytest.mark.parametrize("weights", ["all --learning-rate 2e-4", "lora --learning-rate 2e-3"])
def test_grpo_raises_the_reward(weights, tmp_path, capsys):
    def write(name, moves):
        rows = [LAKE | {"thought": f"ACTION_PLAN: {move}"} for move in moves]
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return f"--data {tmp_path / name}"

    start, out = tmp_path / "undecided", tmp_path / "out"
    supervised = f"controller --weights scratch --steps 40 --learning-rate 2e-3 {write('any', 'LLRRUUD')}"
    train(supervised, toy(tmp_path / "toy", "controller"), start)
    line = f"grpo --weights {weights} {write('down', 'D')} --steps 14 --batch-size 4 --micro-batch 16 --log-every 2"
    rewards = [point["reward"] for point in train(f"{line} --save-every 7", start, out) if "reward" in point]
    assert rewards[-1] > rewards[0] + 0.3
    plans = [specflow("solve", LAKE["before"], "--model", model, "--json")["plan"] for model in (start, out)]
    assert plans[0] != plans[1] == ["D"]

    # As if it had been stopped after its first checkpoint.
    shutil.rmtree(out / "training/checkpoint-14")
    (out / "specflow.json").unlink()
    capsys.readouterr()
    resumed = [point["reward"] for point in train(f"{line} --save-every 7", start, out) if "reward" in point]
    assert resumed[:3] == rewards[:3] and resumed[-1] > rewards[0] + 0.3
    assert capsys.readouterr().out.count("'reward':") == 4
    assert_refused(capsys, f"{line} --kl 1", start, out, "kl was 0.01")
