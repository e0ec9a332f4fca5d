"""Cases for the whole stock edit pipeline."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import diffusers
import peft
import torch

from .expected import Networks, Result
from .files import Json
from .network_cases import INSTRUCTION, LIGHTNING_SCHEDULER, watch_text_encoder
from .shapes import LATENT_CHANNELS
from .stock import Runtime, Transformer, grid_of, load_scheduler, pack, resize_to_area, unpack
from .weights import UNIT, Normal

LORA_RANK, LORA_ALPHA = 3, 6
LORA_TARGETS = ["img_mod.1", "txt_mod.1", "to_q", "to_v", "add_k_proj", "to_out.0", "img_mlp.net.2", "img_in"]


def write_lora(transformer_folder: Path, path: Path) -> None:
    model = Transformer(Runtime(), transformer_folder).model
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=LORA_TARGETS)
    model.add_adapter(config)
    layers = {
        name: Normal(0.0, 0.5 / tensor.shape[1] ** 0.5).sample(tensor.shape, name)
        for name, tensor in peft.get_peft_model_state_dict(model).items()
    }
    # peft holds the targets as a set, whose order would change the file from run to run.
    metadata = config.to_dict() | {"target_modules": LORA_TARGETS}
    diffusers.QwenImageEditPlusPipeline.save_lora_weights(
        path.parent, layers, weight_name=path.name, transformer_lora_adapter_metadata=metadata
    )


@dataclass(frozen=True)
class Edit:
    pictures: Sequence[str]
    # Width and height. Without them the output is as large as the VAE's copy of the last picture.
    size: tuple[int, int] | None
    # Without areas, the one picture is not resized and has the single-image template.
    vae_area: int | None
    encoder_area: int | None
    transformer: str = "edit/transformer"
    lora: str | None = None
    prompt: str = INSTRUCTION
    negative_prompt: str | None = " "
    guidance: float = 4.0
    rescale: bool = True
    steps: int = 4
    lightning: bool = False
    # The threshold of cache-dit's first-block cache.
    step_cache: float | None = None

    def __call__(self, networks: Networks) -> Result:
        pipeline = self.pipeline(networks)
        pictures = [networks.picture(path) for path in self.pictures]
        # The stock default is a literal 1024 x 1024, which does not follow the patched area.
        default = resize_to_area(pictures[-1], self.vae_area) if self.vae_area else pictures[-1]
        width, height = self.size or default.size
        noise = UNIT.sample((LATENT_CHANNELS, height // 8, width // 8), "noise")
        latents = []

        def keep_latent(_pipeline: Any, _step: int, _time: Any, tensors: Json) -> Json:
            latents.append(unpack(tensors["latents"][0], grid_of(noise)))
            return {}

        with ExitStack() as patches, watch_text_encoder(networks) as calls:
            for name, value in self.replaced_globals(default.size).items():
                patches.enter_context(patch.object(sys.modules[type(pipeline).__module__], name, value))
            picture = pipeline(
                image=pictures if self.vae_area else pictures[0],
                prompt=self.prompt,
                negative_prompt=self.negative_prompt,
                true_cfg_scale=self.guidance,
                width=width,
                height=height,
                num_inference_steps=self.steps,
                latents=networks.runtime.batch_of(pack(noise)),
                callback_on_step_end=keep_latent,
            ).images[0]
        facts = {"width": width, "height": height, "sigmas": pipeline.scheduler.sigmas.tolist()}
        if self.step_cache:
            facts["skipped_steps"] = [pipeline.transformer._cached_steps, pipeline.transformer._cfg_cached_steps]
        return Result(vars(self) | facts | calls[0], {"latent": latents[-1]}, {"noise": noise}, picture)

    def pipeline(self, networks: Networks) -> Any:
        root = networks.root
        pipeline = networks.pipeline(
            diffusers.QwenImageEditPlusPipeline if self.vae_area else diffusers.QwenImageEditPipeline,
            # A copy of its own, which a LoRA may change.
            transformer=Transformer(networks.runtime, root / self.transformer).model,
            vae=networks.vae.model,
            scheduler=load_scheduler(root / "edit/scheduler", **(LIGHTNING_SCHEDULER if self.lightning else {})),
        )
        if self.lora:
            pipeline.load_lora_weights(root, weight_name=self.lora)
        if self.step_cache:
            import cache_dit

            # These are the defaults of SGLang and vLLM-Omni.
            config = cache_dit.DBCacheConfig(
                Fn_compute_blocks=1,
                max_warmup_steps=4,
                max_continuous_cached_steps=3,
                residual_diff_threshold=self.step_cache,
            )
            cache_dit.enable_cache(pipeline, cache_config=config)
        return pipeline

    def replaced_globals(self, picture_size: tuple[int, int]) -> Json:
        """The pipelines have no arguments for these settings."""
        replaced: Json = {"calculate_dimensions": lambda _area, _ratio: (*picture_size, None)}
        if self.vae_area:
            replaced = {"VAE_IMAGE_SIZE": self.vae_area, "CONDITION_IMAGE_SIZE": self.encoder_area}
        if not self.rescale:
            # The rescale is a ratio of two norms, and the pipeline takes no others.
            replaced["torch"] = SimpleNamespace(**vars(torch) | {"norm": lambda *_args, **_kwargs: 1.0})
        return replaced
