"""The comparison passes on each kind of model, and fails when the two sides do differ."""

import math
import re
import shutil

import pytest
import torch
from engine import FIXTURES, ROOT

from specflow_tools.files import read_json, write_json
from specflow_tools.parity.__main__ import main
from specflow_tools.parity.case import Text
from specflow_tools.parity.table import compare_tensors, compare_texts
from specflow_tools.parity.widened import WidenedRuntime
from specflow_tools.pictures import read_picture
from specflow_tools.stock import LanguageModel, Runtime

FLOW, VAE = {"Text encoder", "Transformer", "Whole picture"}, {"VAE encoder", "VAE decoder"}
TEXT = {"Logits", "Whole reply"}


def compare(capsys, model, *flags, status=0):
    """Each output's cells."""
    assert main([str(model), "--device=cpu", "--steps=2", "--max-tokens=8", "--max-hops=2", *flags]) == status
    table = capsys.readouterr().out.partition("Verdict\n")[2]
    return {name: cells for name, *cells in (re.split(r"  +", line) for line in table.splitlines())}


@pytest.mark.parametrize(
    ("model", "flags", "outputs"),
    [
        (FIXTURES / "edit", ["--area=6144"], FLOW | VAE),
        (FIXTURES / "qwen3-vl", [], TEXT),
        (FIXTURES / "llama", ["--prompt=Why?"], TEXT),
        ("nano", ["--max-tokens=32"], FLOW | TEXT | {"Whole episode"}),
    ],
    ids=["pipeline", "vision", "text", "nano"],
)
def test_the_engine_in_f32_is_far_nearer_than_bf16(model, flags, outputs, capsys):
    rows = compare(capsys, model, "--tolerance=0.5", *flags)
    assert rows.keys() == outputs and all(verdict == "ok" for *_, verdict in rows.values())


def test_a_model_from_noise_runs_with_its_lora(tmp_path, capsys):
    fields = {part: str(FIXTURES / "edit" / part) for part in ["transformer", "text_encoder", "processor", "vae"]}
    fields |= {"scheduler": str(FIXTURES / "edit/scheduler"), "controller": str(FIXTURES / "qwen3-vl")}
    fields |= {"loras": [f"{FIXTURES / 'lora.safetensors'}:0.7"], "schedule": "linear", "view_area": 2048}
    write_json(tmp_path / "specflow.json", read_json(ROOT / "models/qwen/specflow.json") | fields)
    assert compare(capsys, tmp_path, "--area=6144").keys() == FLOW | VAE | TEXT | {"Whole episode"}


def test_a_difference_is_found_in_its_own_part(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("specflow_tools.parity.stock_outputs.SIGMA", 0.5)
    rows = compare(capsys, "nano", status=1)
    assert [name for name, cells in rows.items() if cells[-1] != "ok"] == ["Transformer"]


def test_nan_and_other_shapes_disagree():
    exact = torch.tensor([1.0, 2.0])
    assert compare_tensors("", exact + 0.01, exact, exact + 0.01, 2).agrees
    for found in (exact + 0.03, exact * math.nan, exact[:1]):
        assert not compare_tensors("", found, exact, exact + 0.01, 2).agrees
    assert not compare_tensors("", exact, exact, exact * math.nan, 2).agrees


def test_a_text_may_differ_only_at_a_near_tie():
    logits = torch.tensor([[0, 5, 0], [0, 5, 4.9]])
    exact = Text("bb", [1, 1], logits)
    for text, tokens, agrees in [
        ("bc", [1, 2], True),
        ("ba", [1, 0], False),
        ("b", [1], False),
        ("b b", [1, 1], False),
    ]:
        assert compare_texts("", Text(text, tokens, logits), exact, exact, 0.2).agrees == agrees


@torch.no_grad()
def test_widened_weights_give_the_bits_of_f32():
    plain, widened = (LanguageModel(runtime, FIXTURES / "qwen3-vl") for runtime in (Runtime(), WidenedRuntime()))
    assert torch.bfloat16 in {weight.dtype for weight in widened.model.parameters()}
    parts = [read_picture(FIXTURES / "pictures/wide.png"), "What?"]
    assert torch.equal(plain.reply(parts, 3).logits, widened.reply(parts, 3).logits)


def test_bad_input_is_refused(tmp_path, capsys):
    shutil.copytree(FIXTURES / "llama", tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    for words, cause in [
        ([tmp_path], "not a model"),
        ([tmp_path / "bare"], "safetensors"),
        (["paper"], "no weights"),
        (["nano", "--image", ROOT / "README.md"], "not a PNG"),
    ]:
        assert main([*map(str, words), "--device=cpu"]) == 2 and cause in capsys.readouterr().err
