"""In every mode the flow's loss falls, and the engine draws from the exported folder what the trainer draws."""

import json
import shutil

import pytest
import torch
from engine import FIXTURES, GOLDEN, NANO, specflow
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from torch._dynamo.testing import CompileCounterWithBackend
from toys import change, distance, small_qwen, toy, train, trainer

from specflow_tools.episode import directives
from specflow_tools.files import read_json, write_json
from specflow_tools.spectral import idct
from specflow_tools.training.rows import Row
from specflow_tools.training.wear import Wear

SCRATCH = "flow --weights scratch --steps 30 --learning-rate 2e-3 --final-learning-rate 0 --flow-steps 3"
LORA = "flow --lora-rank 4 --steps 12 --learning-rate 3e-3 --micro-batch 2"
WITH_NANOS_CONTROLLER = {
    "controller": str(NANO / "controller"),
    "prompts": read_json(NANO / "specflow.json")["prompts"],
}


def first_drawing(model, out, *flags):
    """The engine's first thought on a lake, and the workspace that follows it."""
    result = specflow("solve", GOLDEN / "lake4.txt", "--model", model, "--max-hops", 2, "--out", out, "--json", *flags)
    workspaces = load_file(out / "workspaces.safetensors")
    return next(iter(result["thoughts"]), None), workspaces[f"workspace.{len(workspaces) - 1}"]


def engines_noise(model, folder):
    """A dense hop ends on its noise if the network's output is zero."""
    manifest = read_json(model / "specflow.json")
    parts = ["controller", "text_encoder", "processor", "vae", "scheduler"]
    shutil.copytree(model / manifest["transformer"], folder / "transformer")
    file = next((folder / "transformer").glob("*.safetensors"))
    save_file({name: value * ("proj_out" not in name) for name, value in load_file(file).items()}, file)
    fields = {part: str(model / manifest[part]) for part in parts if manifest.get(part)}
    fields |= {"transformer": "transformer", "loras": [], "schedule": "dense", "rescale": False}
    write_json(folder / "specflow.json", manifest | fields)
    return first_drawing(folder, folder / "run")[1]


def own_drawing(task, thought, noise):
    guide = thought and directives(thought)["GUIDE"]
    query = read_json(GOLDEN / "lake4.json")["query"]
    fields = {"task": "lake", "query": query, "guide": guide, "thought": thought or "ACTION_PLAN:"}
    row = Row(before="lake4.png", after="lake4.png", folder=GOLDEN, place="", **fields)
    detail = directives(thought or "").get("DETAIL", "high").strip()
    scene = task.scene(task.prepare([row], None)._replace(detail=detail), Wear(task.settings, 0, 0))
    return idct(task.draw(scene, None if noise is None else scene.hop.coefficients(noise[None])))[0]


def check(line, model, tmp_path, *flags, rows=("--sample", "flow")):
    """A few steps learn little of a task, but much of a few rows."""
    specflow("dataset", "--task", "lake", "--size", 4, "--count", 4, *rows, "--out", tmp_path / "data")
    line, out = f"{line} --data {tmp_path / 'data'}", tmp_path / "out"
    curves = train(line, model, out)
    assert curves[-1]["probe_loss"] < 0.95 * curves[0]["probe_loss"]
    thought, drawn = first_drawing(out, tmp_path / "run", *flags)
    noise = engines_noise(out, tmp_path / "noise") if read_json(out / "specflow.json")["start"] == "noise" else None
    own, untrained = (own_drawing(trainer(line, model, out, trained), thought, noise) for trained in (True, False))
    # The engine rounds a LoRA's sum with each weight to bf16.
    share = 0.05 if line.startswith(LORA) else 0.001
    assert distance(drawn, own) < share * distance(untrained, own)
    return out


@pytest.mark.parametrize(
    "mode",
    [
        "--optimiser muon --thin-wide-bands --schedule cosine linear --detail high low",
        "--schedule dense --guidance 2",
        "--path straight --time uniform --schedule linear --condition trace",
        "--start noise --schedule linear",
        "--start noise --schedule fixed --time uniform",
        "--start noise --schedule dense --freeze-text-encoder",
    ],
)
def test_from_scratch_in_pixels(mode, tmp_path):
    out = check(f"{SCRATCH} {mode}", toy(tmp_path / "toy", "transformer"), tmp_path)
    assert not [value for value in read_json(out / "specflow.json").values() if str(tmp_path) in str(value)]


@pytest.mark.parametrize("mode", ["--start workspace", "--start workspace --path straight", "--start noise"])
def test_from_scratch_in_latents(mode, tmp_path):
    model = small_qwen(tmp_path / "model", **WITH_NANOS_CONTROLLER)
    check(f"{SCRATCH} --schedule linear --freeze-text-encoder {mode}", model, tmp_path)


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("", {}),
        (
            "--schedule linear --bf16 True",
            {"transformer": str(FIXTURES / "transformer-2511"), "whole_references": True},
        ),
        ("--start workspace --schedule linear --flow-steps 2", {"rescale": False}),
    ],
)
def test_a_lora_on_qwen_image_edit(mode, settings, tmp_path):
    model = small_qwen(tmp_path / "model", **WITH_NANOS_CONTROLLER, **settings)
    out = check(f"{LORA} {mode}", model, tmp_path)
    assert {path.name for path in out.iterdir()} == {"specflow.json", "training", "transformer-lora"}


def test_a_part_trained_whole_takes_in_its_lora_and_its_processor(tmp_path):
    model, first = small_qwen(tmp_path / "model", **WITH_NANOS_CONTROLLER), tmp_path / "first"
    train(f"{LORA} --steps 3 --task lake --size 4", model, first)
    out = check("flow --weights all --steps 8 --learning-rate 1e-3", first, tmp_path)
    assert (read_json(out / "specflow.json")["loras"], read_json(out / "specflow.json")["processor"]) == ([], None)


def test_whole_routes_train_image_mode(tmp_path):
    out = check(SCRATCH, toy(tmp_path / "toy", "transformer"), tmp_path, "--mode", "image", rows=("--style", "whole"))
    assert read_json(out / "specflow.json")["trained"]["mode"] == ["specflow", "image"]


def test_a_users_own_pairs_give_a_lora_that_edit_takes(tmp_path):
    rows = []
    for name in ("wide", "tall", "aligned"):
        ImageOps.invert(Image.open(FIXTURES / f"pictures/{name}.png")).save(tmp_path / f"{name}.webp")
        rows.append({"before": str(FIXTURES / f"pictures/{name}.png"), "after": f"{name}.webp", "guide": "Invert it"})
    (tmp_path / "hops.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model, out = small_qwen(tmp_path / "model"), tmp_path / "out"
    assert train(f"flow --data {tmp_path} --epochs 2 --learning-rate 3e-3", model, out)[-1]["step"] == 6

    def edit(name, *flags):
        specflow("edit", "--image", rows[0]["before"], "--prompt", "Invert it", "--output", tmp_path / name, *flags)
        return (tmp_path / name).read_bytes()

    with_lora = edit("a.png", "--model", model, "--lora", out / "transformer-lora")
    assert with_lora == edit("b.png", "--model", out) != edit("c.png", "--model", model)


def test_a_hop_keeps_to_the_most_band_tokens(tmp_path):
    model = toy(tmp_path / "toy", "transformer")
    for limit, widest in [(256, 8), (255, 4), (63, 2), (1, 2)]:
        task = trainer(f"{SCRATCH} --size 4 --max-band-tokens {limit}", model, tmp_path / "out", trained=False)
        batch = task.prepare(task.run.data.batch(0, 0, 1), None)
        assert task.plan(batch, batch.before.shape[-2:]).steps[-1].side == widest


def test_compiled_blocks_learn_what_plain_ones_do(tmp_path):
    model, line = toy(tmp_path / "toy", "transformer"), f"{SCRATCH} --size 3 --schedule fixed --steps 3 --log-every 1"
    plain = train(line, model, tmp_path / "plain")
    # This backend traces the same graphs as the default, and needs no C++ compiler.
    with torch.compiler.set_stance(force_backend=(backend := CompileCounterWithBackend("aot_eager"))):
        compiled = train(f"{line} --compile", model, tmp_path / "compiled")
    assert backend.frame_count > 0
    assert [point["loss"] for point in compiled[1:]] == pytest.approx([point["loss"] for point in plain[1:]], rel=1e-3)
    names = [set(load_file(next(tmp_path.glob(f"{run}/transformer/*.safetensors")))) for run in ("plain", "compiled")]
    assert names[0] == names[1]


def test_nano_already_draws_what_the_expert_draws(tmp_path):
    line = "flow --weights all --steps 1 --size 5 --batch-size 8 --stale 0 --wear 0"
    assert train(line, "nano", tmp_path / "out")[0]["probe_drawing_error"] < 0.02


@pytest.mark.parametrize("start", ["workspace", "noise"])
def test_the_straight_path_is_the_one_that_the_sampler_walks(start, tmp_path):
    """A loss would fall towards a wrong target too. So a sampler is given the targets as its network's outputs."""
    line = f"{SCRATCH} --start {start} --path straight --flow-steps 6 --schedule linear"
    task = trainer(line, toy(tmp_path / "toy", "transformer"), tmp_path / "out", trained=False)
    scene = task.scene(task.prepare(task.run.data.batch(0, 0, 1), None), Wear(task.settings, 0, 0))
    hop, rows = scene.hop, scene.rows(len(scene.before))
    state = hop.starting_noise(torch.randn_like(scene.before)) if start == "noise" else scene.before
    for step in hop.steps:
        seen, end = hop.picture(state, step.side), hop.picture(scene.after, step.side)
        taught, velocity = task.on_the_path(scene, rows, step.side, torch.full([len(rows)], step.sigma))
        assert torch.allclose(taught - step.sigma * velocity, end, atol=1e-5)
        if start == "workspace":
            assert torch.allclose(seen, taught, atol=1e-5)
        else:
            # They differ in their noise, and in the signal that a late band has yet to gain.
            noises = [(picture - (1 - step.sigma) * end).std() for picture in (seen, taught)]
            assert noises == pytest.approx([step.sigma] * 2, rel=0.1)
        state = hop.advance(state, step, (seen - end) / step.sigma)
    assert torch.allclose(state, scene.after, atol=1e-4)


def test_bf16_keeps_the_time_exact(tmp_path):
    model = toy(tmp_path / "toy", "transformer")
    change(model / "specflow.json", steps=3)
    task, seen = trainer(f"{SCRATCH} --schedule fixed", model, tmp_path / "out", trained=False), []
    task.run.bf16 = True
    task.transformer.network.time_text_embed.time_proj.register_forward_pre_hook(lambda _, times: seen.append(times[0]))
    own_drawing(task, "GUIDE: Draw.", None)
    assert torch.equal(torch.stack(seen)[:, 0], torch.tensor([1, 2 / 3, 1 / 3]))
