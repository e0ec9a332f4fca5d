"""Runs are seeded, resume to the same bits, spread over processes, and never overwrite what is not theirs."""

import os
import socket
import subprocess
import sys

import filelock
import pytest
from engine import specflow
from toys import arguments, assert_refused, curves, toy, train

from specflow_tools.training.__main__ import main
from specflow_tools.training.loop import Loop

FLOW = "flow --weights scratch --size 3 2x4 --steps 6 --flow-steps 2 --optimiser muon --log-every 1 --save-every 2"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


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
    assert_refused(capsys, FLOW, tmp_path, tmp_path / "out", "version", "transformer: Field required")
