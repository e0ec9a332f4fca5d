"""Writes the parity fixtures: tiny random checkpoints, and what the stock libraries compute from them."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from . import shapes
from .checkpoints import save_random, write_controller, write_diffusers_model, write_edit_pipeline, write_language_model
from .edit_cases import Edit, write_lora
from .episode_cases import Episode
from .expected import Case, Recorder
from .files import FIXTURES
from .network_cases import (
    ALIGNED,
    TALL,
    WIDE,
    Chat,
    Prediction,
    PromptEmbedding,
    vae_decoding,
    vae_encoding,
    write_sigmas,
)
from .pictures import write_pictures
from .saved import write_saved
from .stock import set_up
from .vocabulary import write_tokenizer

PICTURE_SIZES = {WIDE: (203, 131), TALL: (48, 80), ALIGNED: (160, 96)}
VAE_AREA, ENCODER_AREA = 112 * 112, 160 * 160
GRIDS = [(5, 3), (3, 7), (5, 5)]
EDIT = Edit([WIDE], size=(80, 48), vae_area=VAE_AREA, encoder_area=ENCODER_AREA)

CASES: dict[str, Case] = {
    "text-encoder-one-picture": PromptEmbedding([WIDE], ENCODER_AREA),
    "text-encoder-two-pictures": PromptEmbedding([WIDE, TALL], ENCODER_AREA),
    "transformer": Prediction("edit/transformer", GRIDS, text_tokens=11),
    "transformer-2511": Prediction("transformer-2511", GRIDS, text_tokens=11),
    "vae-encoder": vae_encoding,
    "vae-decoder": vae_decoding,
    "edit-one-picture": replace(EDIT, size=None),
    "edit-two-pictures": replace(EDIT, pictures=[WIDE, TALL], steps=3),
    "edit-2511": replace(EDIT, pictures=[TALL, WIDE], transformer="transformer-2511"),
    "edit-lightning": replace(EDIT, lora="lora.safetensors", lightning=True, guidance=1.0, negative_prompt=None),
    "edit-diffthinker": Edit([ALIGNED], size=None, vae_area=None, encoder_area=None, negative_prompt="", rescale=False),
    "edit-step-cache": replace(EDIT, pictures=[TALL], transformer="transformer-deep", steps=20, step_cache=0.24),
    "edit-true-sizes": replace(EDIT, vae_area=1024 * 1024, encoder_area=384 * 384, steps=3),
}
# These choose tokens, so each takes a seed for its prompt.
GREEDY_CASES: dict[str, Callable[[int], Case]] = {
    "qwen2": partial(Chat, "qwen2", []),
    "qwen3": partial(Chat, "qwen3", []),
    "llama": partial(Chat, "llama", []),
    "qwen3-vl-no-picture": partial(Chat, "qwen3-vl", []),
    "qwen3-vl-one-picture": partial(Chat, "qwen3-vl", [WIDE]),
    "qwen3-vl-two-pictures": partial(Chat, "qwen3-vl", [WIDE, TALL]),
    "episode-workspace": partial(Episode, None),
    "episode-noise": partial(Episode, ENCODER_AREA),
}


def write_inputs(root: Path) -> None:
    write_pictures(root, PICTURE_SIZES)
    write_edit_pipeline(root / "edit", shapes.tiny())
    write_diffusers_model(root / "transformer-2511", "transformer", shapes.tiny_transformer_2511())
    write_diffusers_model(root / "transformer-deep", "transformer", shapes.tiny_deep_transformer())
    write_lora(root / "edit/transformer", root / "lora.safetensors")
    write_controller(root / "qwen3-vl", shapes.tiny(), partial(save_random, max_shard_size="800KB"))
    for name, config in shapes.tiny_text_models().items():
        write_language_model(root / name, config, save_random)
        write_tokenizer(root / name, "chat_template.jinja" if name == "qwen3" else "tokenizer_config.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=FIXTURES, help="default: tests/fixtures")
    parser.add_argument("--only", default="", metavar="PREFIX", help="compute only the cases whose names start so")
    arguments = parser.parse_args()
    set_up()
    write_inputs(arguments.out)
    write_saved(arguments.out)
    write_sigmas(arguments.out)
    recorder = Recorder(arguments.out)
    for name in (name for name in [*GREEDY_CASES, *CASES] if name.startswith(arguments.only)):
        if name in CASES:
            recorder.record(name, CASES[name])
        else:
            recorder.record_without_ties(name, GREEDY_CASES[name])


if __name__ == "__main__":
    main()
