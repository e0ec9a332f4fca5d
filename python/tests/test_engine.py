"""The installed wheel, as a user calls it."""

import _thread
import io
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from PIL import Image
from safetensors.numpy import load_file

import specflow

ROOT = Path(__file__).resolve().parents[2]
FIXTURES, GOLDEN = ROOT / "tests" / "fixtures", ROOT / "tests" / "golden"
COMMAND = Path(sys.executable).with_name("specflow")
LAKE = "SFF\nHHF\nFFG"
# The fixtures are from PyTorch in f32.
os.environ["SPECFLOW_CPU_DTYPE"] = "float32"


@pytest.fixture(scope="module")
def nano():
    return specflow.Engine("nano", device="cpu")


def command(*words):
    return json.loads(subprocess.run([COMMAND, *words, "--json", "--device=cpu"], stdout=subprocess.PIPE).stdout)


def case(name):
    return json.loads((FIXTURES / "expected" / f"{name}.json").read_text())


def test_a_call_takes_the_fields_of_a_row():
    adapters = {"a": FIXTURES / "lora.safetensors"}
    picture, settings = FIXTURES / "pictures/tall.png", {"steps": 2, "no_resize": True}
    named = specflow.Engine(FIXTURES / "edit", device="cpu", lora_modules=adapters)
    merged = specflow.Engine(FIXTURES / "edit", device="cpu", lora=adapters["a"])
    seeds = named.edit("Red", picture, lora="a", n=2, **settings).images
    assert seeds[1] == merged.edit("Red", picture, seed=1, **settings).image
    assert seeds[0] != named.edit("Red", picture, **settings).image

    vlm = specflow.Engine(FIXTURES / "qwen3-vl", device="cpu")
    reply = vlm.chat(messages=[{"role": "user", "content": "Which?"}], structured_outputs={"choice": ["a", "b"]})
    assert reply.text in {"a", "b"} and reply.reasoning is None


def test_a_level_is_solved_and_shown(nano):
    result = nano.solve(LAKE)
    assert result.solved and result.plan == ["R", "R", "D", "D"]
    assert [image.size for image in result.images] == [(24, 24)] * len(result.thoughts)
    assert Image.open(io.BytesIO(result._repr_png_())).width > 24 * len(result.thoughts)
    assert nano.solve(LAKE, judge=lambda result: result.plan[0] == "D").solved is False


def test_every_form_of_input_gives_what_the_command_gives(nano):
    text, picture = GOLDEN / "lake4.txt", GOLDEN / "lake4.png"
    sources = [text.read_text(), text, picture, picture.read_bytes(), Image.open(picture).convert("RGBA")]
    expected = command("solve", text, "--guidance=3")
    for result in nano.solve(sources, guidance=3):
        assert (result.thoughts, result.report["settings"]) == (expected["thoughts"], expected["settings"])


def test_errors_name_their_cause_and_their_input(nano):
    with pytest.raises(specflow.Error, match=r"unknown fields.*step"):
        nano.solve(LAKE, step=3)
    with pytest.raises(specflow.Error, match="a Path as a file"):
        nano.solve(str(GOLDEN / "lake4.txt"))
    with pytest.raises(specflow.Error, match="input 1"):
        nano.solve([LAKE, "SFQ"])
    with pytest.raises(specflow.Error, match="possible values: auto"):
        specflow.Engine(device="tpu")
    bad, good = nano.solve(["SFQ", LAKE], return_exceptions=True)
    assert isinstance(bad, specflow.Error) and good.solved


def test_ctrl_c_cancels_the_work(nano):
    """The timer's thread runs only if the GIL is released. Uncancelled, the lakes would hold the engine for hours."""
    # A process that starts in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        nano.solve(["S" + "F" * 23 + ("\n" + "F" * 24) * 22 + "\n" + "F" * 23 + "G"] * 1000)
    assert nano.solve(LAKE).solved


def test_a_thought_or_a_picture_can_be_replaced(nano):
    plain = nano.solve(LAKE)
    assert [hop.thought for hop in nano.episode(LAKE)] == plain.thoughts

    episode = nano.episode(LAKE)
    episode.step()
    assert episode.step(thought="A_PREFIX: D\nDONE").image == plain.images[1]
    assert episode.done and (episode.result.plan, episode.result.solved) == (["D"], False)

    # Shown the first picture again, the controller has no route to read.
    episode = nano.episode(LAKE)
    episode.step()
    assert episode.step(image=plain.images[0]).image == plain.images[0]
    assert episode.result.thoughts != plain.thoughts


def test_chat_writes_what_transformers_writes():
    expected = case("qwen3-vl-one-picture")
    engine, picture = specflow.Engine(FIXTURES / "qwen3-vl", device="cpu"), FIXTURES / expected["pictures"][0]
    options = {"max_tokens": len(expected["tokens"]), "temperature": 0, "repetition_penalty": 1}
    assert engine.chat(expected["prompt"], images=[Image.open(picture)], **options).text == expected["text"]
    seeing, blind = engine.chat([expected["prompt"]] * 2, images=[picture, []], **options)
    assert seeing.text == expected["text"] != blind.text


def test_an_edit_from_diffusers_latents_draws_what_diffusers_draws():
    expected, noise = (
        case("edit-diffthinker"),
        load_file(FIXTURES / "expected" / "edit-diffthinker.safetensors")["noise"],
    )
    channels, height, width = noise.shape
    packed = (
        noise.reshape(channels, height // 2, 2, width // 2, 2).transpose(1, 3, 0, 2, 4).reshape(1, -1, 4 * channels)
    )
    loras = [FIXTURES / expected["lora"]] if expected["lora"] else []
    engine = specflow.Engine(
        FIXTURES / "edit", device="cpu", lora=loras, transformer=FIXTURES / expected["transformer"]
    )
    options = {name: expected[name] for name in ("steps", "guidance", "negative_prompt", "width", "height")}
    options |= {"no_rescale": not expected["rescale"], "no_resize": True, "no_picture_labels": True}
    images = [FIXTURES / name for name in expected["pictures"]]
    found = engine.edit(expected["prompt"], images, latents=packed, **options).image
    stock = Image.open(FIXTURES / "expected" / "edit-diffthinker.png")
    assert found.size == stock.size
    assert max(abs(ours - theirs) for ours, theirs in zip(found.tobytes(), stock.tobytes(), strict=True)) <= 24
    with pytest.raises(specflow.Error, match="has the shape"):
        engine.edit(expected["prompt"], images, latents=noise, **options)


@pytest.mark.skipif(sys.platform != "linux" or os.environ.get("NVCC") == "", reason="needs a build with nvcc")
def test_the_module_checks_its_kernels_and_runs_on_an_emulated_gpu(tmp_path):
    program = "import specflow; print(specflow.Engine().solve('SFG').report['device'])"
    environment = os.environ | {"SPECFLOW_CACHE_DIR": str(tmp_path)}
    emulated = [ROOT / "tools" / "emulate", sys.executable, "-c", program]
    assert subprocess.run(emulated, env=environment, stdout=subprocess.PIPE, text=True).stdout == "cuda\n"
    assert any(tmp_path.glob("kernels/*/checks.json"))
