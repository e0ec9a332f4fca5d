"""Cases for each network alone."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .expected import Networks, Result
from .files import Json, write_json
from .pictures import to_floats
from .shapes import LATENT_CHANNELS
from .stock import Grid, load_scheduler, resize_to_area, scheduled_sigmas
from .weights import UNIT

WIDE, TALL, ALIGNED = "pictures/wide.png", "pictures/tall.png", "pictures/aligned.png"
# The combining accent is there for NFC to compose.
INSTRUCTION = "Paint the cafe\u0301's 12 circles red,\n\nand keep the rest."
GREEDY_STEPS = 12
# Exact in bf16, which the stock transformer rounds its time to.
SIGMA = 0.671875
LIGHTNING_SCHEDULER: Json = {"base_shift": math.log(3), "max_shift": math.log(3), "shift_terminal": None}


@dataclass(frozen=True)
class Chat:
    model: str
    pictures: Sequence[str]
    seed: int

    def __call__(self, networks: Networks) -> Result:
        prompt = f"What's in the cafe\u0301?\n\nAnswer question {self.seed}."
        parts: list[Any] = [*map(networks.picture, self.pictures), prompt]
        reply = networks.language_model(self.model).reply(parts, GREEDY_STEPS)
        facts = {"model": self.model, "pictures": self.pictures, "prompt": prompt, "ids": reply.prompt_ids}
        answer = {"tokens": reply.tokens, "text": reply.text, "least_lead": networks.lead(reply.logits)}
        return Result(facts | answer, {"logits": reply.logits})


@contextmanager
def watch_text_encoder(networks: Networks) -> Iterator[list[Json]]:
    """Collects the token ids and the patch grids of each call."""
    calls: list[Json] = []

    def note(_model: Any, _args: Any, inputs: Json) -> None:
        calls.append({"ids": inputs["input_ids"][0].tolist(), "patch_grids": inputs["image_grid_thw"][:, 1:].tolist()})

    with networks.text_encoder.model.register_forward_pre_hook(note, with_kwargs=True):
        yield calls


@dataclass(frozen=True)
class PromptEmbedding:
    pictures: Sequence[str]
    encoder_area: int

    def __call__(self, networks: Networks) -> Result:
        pipeline = networks.pipeline()
        pictures = [resize_to_area(networks.picture(path), self.encoder_area) for path in self.pictures]
        with watch_text_encoder(networks) as calls:
            embeddings, _ = pipeline.encode_prompt(INSTRUCTION, pictures, device=networks.runtime.device)
        facts = {"prompt": INSTRUCTION, "dropped_tokens": pipeline.prompt_template_encode_start_idx}
        return Result(vars(self) | facts | calls[0], {"embeddings": embeddings[0]})


@dataclass(frozen=True)
class Prediction:
    transformer: str
    grids: Sequence[Grid]
    text_tokens: int

    def __call__(self, networks: Networks) -> Result:
        transformer = networks.transformer(self.transformer)
        config = transformer.model.config
        tokens = UNIT.sample((sum(rows * columns for rows, columns in self.grids), config.in_channels), "tokens")
        text = UNIT.sample((self.text_tokens, config.joint_attention_dim), "text") * 4
        output = transformer.predict(tokens, self.grids, text, SIGMA)
        return Result(vars(self) | {"sigma": SIGMA}, {"output": output}, {"tokens": tokens, "text": text})


def vae_encoding(networks: Networks) -> Result:
    return Result({"picture": TALL}, {"latent": networks.vae.encode(to_floats(networks.picture(TALL)))})


def vae_decoding(networks: Networks) -> Result:
    width, height = networks.picture(TALL).size
    latent = UNIT.sample((LATENT_CHANNELS, height // 8, width // 8), "latent")
    return Result({"width": width, "height": height}, {"pixels": networks.vae.decode(latent)}, {"latent": latent})


def write_sigmas(root: Path) -> None:
    def table(sizes: Sequence[tuple[int, int]], overrides: Json) -> list[Json]:
        scheduler = load_scheduler(root / "edit/scheduler", **overrides)
        return [
            {"tokens": tokens, "steps": steps, "sigmas": scheduled_sigmas(scheduler, tokens, steps)}
            for tokens, steps in sizes
        ]

    published = table([(15, 2), (256, 3), (1024, 20), (4096, 4), (4128, 40), (16384, 5)], {})
    lightning = table([(15, 1), (4096, 4), (1024, 8)], LIGHTNING_SCHEDULER)
    write_json(root / "expected/sigmas.json", {"published": published, "lightning": lightning})
