"""Runs are seeded, resume to the same bits, spread over processes, and never overwrite what is not theirs."""

import json
import os
import socket
import subprocess
import sys

import filelock
import pytest
import torch
from engine import BINARY, FIXTURES, specflow
from toys import arguments, assert_refused, curves, small_qwen, toy, train, trainer

from specflow import Engine
from specflow_tools.files import read_json, write_json
from specflow_tools.training.__main__ import main
from specflow_tools.training.loop import Loop, Passes, unchanged
from specflow_tools.training.muon import Muon32

FLOW = "flow --weights scratch --size 3 2x4 --steps 6 --flow-steps 2 --optimiser muon --log-every 1 --save-every 2"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
LATER_OPTIONS = {"compile", "max_band_tokens", "mode"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return toy(tmp_path_factory.mktemp("models") / "toy", "transformer")


def losses(out):
    return [(point["step"], point.get("loss")) for point in curves(out)]


def test_a_stopped_run_resumes_to_the_same_bits(model, tmp_path, monkeypatch):
    take_step = Loop.take_step

    def stop_after_three(loop, passes):
        if loop.step == 3:
            raise KeyboardInterrupt
        return take_step(loop, passes)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "take_step", stop_after_three)
        train(FLOW, model, tmp_path / "stopped")
    assert not (tmp_path / "stopped/specflow.json").exists()
    main([*arguments(FLOW, model, tmp_path / "stopped"), "--workers", "2"])
    train(FLOW, model, tmp_path / "whole")
    train(f"{FLOW} --seed 1", model, tmp_path / "other")
    stopped, whole, other = ((tmp_path / name / WEIGHTS).read_bytes() for name in ("stopped", "whole", "other"))
    assert stopped == whole != other
    assert losses(tmp_path / "stopped") == losses(tmp_path / "whole")


def test_two_processes_learn_what_one_does_with_both_batches(tmp_path):
    specflow("dataset", "--size", 3, "--count", 4, "--sample", "controller", "--out", tmp_path / "data")
    model = toy(tmp_path / "toy", "controller")
    line = f"controller --weights scratch --data {tmp_path / 'data'} --epochs 4 --stale 0 --wear 0 --log-every 1"
    alone = train(f"{line} --batch-size 4 --micro-batch 3", model, tmp_path / "one")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    group |= {"ACCELERATE_USE_CPU": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [
        sys.executable,
        "-m",
        "specflow_tools.training",
        *arguments(f"{line} --batch-size 2", model, tmp_path / "two"),
    ]
    processes = [
        subprocess.Popen(command, env=os.environ | group | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"
    ]
    assert [process.wait(300) for process in processes] == [0, 0]
    together = curves(tmp_path / "two")
    for measure in ("loss", "gradient_norm"):
        expected = [point[measure] for point in alone[1:]]
        assert [point[measure] for point in together[1:]] == pytest.approx(expected, rel=1e-3)


def test_a_folder_is_written_by_one_run_only(model, tmp_path, capsys):
    assert_refused(capsys, FLOW, model, model, "not empty")
    out = tmp_path / "out"
    train(FLOW, model, out)
    written = (out / WEIGHTS).stat().st_mtime_ns
    assert_refused(capsys, f"{FLOW} --learning-rate 1", model, out, "learning_rate was 0.0001")
    with filelock.FileLock(out / "training/lock"):
        assert_refused(capsys, FLOW, model, out, "another run")
    train(FLOW, model, out)
    assert (out / WEIGHTS).stat().st_mtime_ns == written and "already trained" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("flow", "--steps"),
        ("flow --steps 0", "greater than 0"),
        ("flow --steps 1 --size 99", "its size is 99"),
        ("flow --steps 1 --size big", "size"),
        ("flow --steps 1 --start noise --path rollout", "--path straight"),
        ("flow --steps 1 --weights all", "no file named"),
        (f"{FLOW} --learning-rate 1e30", "--learning-rate"),
        ("controller --steps 1 --new-tokens hello", "--weights all"),
        ("controller --data missing", "missing"),
        ("grpo --steps 1 --weights scratch", "--style whole"),
    ],
)
def test_bad_settings_are_refused(line, cause, model, tmp_path, capsys):
    assert_refused(capsys, line, model, tmp_path / "out", cause)


def test_what_is_not_a_model_is_refused(tmp_path, capsys):
    assert_refused(capsys, FLOW, tmp_path, tmp_path / "out", "specflow.json")
    (tmp_path / "specflow.json").write_text('{"version": 2}')
    assert_refused(capsys, FLOW, tmp_path, tmp_path / "out", "version is 2")
    (tmp_path / "specflow.json").write_text('{"version": 1}')
    assert_refused(capsys, FLOW, tmp_path, tmp_path / "out", "specflow.json", "missing field")


def test_a_run_that_was_stored_before_an_option_existed_resumes(model, tmp_path, capsys):
    out = tmp_path / "out"
    train(FLOW, model, out)
    whole = (out / WEIGHTS).read_bytes()
    (out / "specflow.json").unlink()
    stored = read_json(out / "training/settings.json")
    write_json(out / "training/settings.json", {name: stored[name] for name in stored.keys() - LATER_OPTIONS})
    assert_refused(capsys, f"{FLOW} --max-band-tokens 9", model, out, "max_band_tokens was None")
    train(FLOW, model, out)
    assert (out / "specflow.json").exists() and (out / WEIGHTS).read_bytes() == whole


def test_muon_in_f32_takes_pytorchs_steps():
    torch.manual_seed(0)
    start = torch.randn(24, 16)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    optimisers = [
        kind([weight], adjust_lr_fn="match_rms_adamw") for kind, weight in [(Muon32, ours), (torch.optim.Muon, theirs)]
    ]
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn_like(start)
        for optimiser in optimisers:
            optimiser.step()
    # PyTorch's rounds to bf16.
    assert torch.dist(ours, theirs) < 0.03 * torch.dist(start, theirs)


def test_a_model_trained_on_other_pictures_takes_them(tmp_path):
    picture = str(FIXTURES / "pictures/aligned.png")
    row = {"before": picture, "query": "Is it day?", "thought": "ANSWER: no"}
    (tmp_path / "hops.jsonl").write_text(json.dumps(row))
    model, line = toy(tmp_path / "toy", "controller"), "controller --weights scratch --learning-rate 3e-3"
    train(f"{line} --data {tmp_path} --epochs 30", model, tmp_path / "out")
    assert specflow("solve", picture, "--prompt", row["query"], "--model", tmp_path / "out", "--json")["answer"] == "no"
    train(f"{line} --size 3 --steps 1", model, tmp_path / "levels")
    assert read_json(tmp_path / "levels/specflow.json")["pictures"] == "tiles"


def test_a_binary_generates_the_same_levels(model, tmp_path, capsys):
    line = f"{FLOW} --steps 1"
    train(line, model, tmp_path / "module")
    train(f"{line} --binary {BINARY}", model, tmp_path / "binary")
    assert losses(tmp_path / "module") == losses(tmp_path / "binary")
    assert_refused(capsys, f"{line} --binary missing", model, tmp_path / "out", "cannot generate levels", "missing")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_make_the_batches_that_the_main_process_makes(method, tmp_path):
    """These pictures are resized, on rayon's threads, which a fork leaves behind."""
    task = trainer("controller --steps 1 --size 4 --batch-size 2", small_qwen(tmp_path), tmp_path / "out", False)
    passes = Passes(task.run.data, task.prepare, task.options, 0, 1)
    Engine("nano", device="cpu").solve("SG", max_hops=2)
    expected = passes[0][0][2].inputs
    loader = torch.utils.data.DataLoader(
        passes, None, sampler=[0], num_workers=1, collate_fn=unchanged, multiprocessing_context=method, timeout=600
    )
    [[(_, _, batch), _]] = loader
    assert batch.inputs.keys() == expected.keys()
    assert all(torch.equal(batch.inputs[name], expected[name]) for name in expected)
