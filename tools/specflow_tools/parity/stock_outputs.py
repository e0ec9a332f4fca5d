"""The stock libraries' side. A pipeline runs as diffusers' own, and a SpecFlow model in the reference loop."""

import gc
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import diffusers
import peft
import torch

from ..episode import Model, Settings
from ..network_cases import SIGMA
from ..pictures import to_floats
from ..stock import (
    LanguageModel,
    Reply,
    Runtime,
    Transformer,
    Vae,
    grid_of,
    load_scheduler,
    mark_picture_tokens,
    pack,
    resize_to_area,
    unpack,
)
from .case import Case, Outputs, Text
from .engine_outputs import transformer_inputs


def add_loras(network: Any, loras: Sequence[tuple[Path, float]]) -> None:
    """They stay beside the weights, as they do in the stock libraries."""
    names = [f"lora{index}" for index in range(len(loras))]
    for name, (path, _) in zip(names, loras, strict=True):
        folder = path if path.is_dir() else path.parent
        if (folder / "adapter_config.json").is_file():
            # This changes `network` in place.
            peft.PeftModel.from_pretrained(network, folder, adapter_name=name)
        else:
            loader = diffusers.QwenImageEditPlusPipeline
            tensors, metadata = loader.lora_state_dict(path, return_lora_metadata=True)
            loader.load_lora_into_transformer(tensors, network, adapter_name=name, metadata=metadata)
    if loras:
        diffusers.utils.set_weights_and_activate_adapters(network, names, [strength for _, strength in loras])


def as_text(replies: Sequence[Reply]) -> Text:
    tokens = [token for reply in replies for token in reply.tokens]
    return Text(
        "\n".join(reply.text for reply in replies), tokens, torch.cat([reply.logits for reply in replies]).cpu()
    )


def load_controller(case: Case, runtime: Runtime) -> LanguageModel:
    controller = LanguageModel(runtime, case.folder("controller"), case.folder("controller_processor", "controller"))
    add_loras(controller.model, case.networks.loras[1])
    controller.model.generation_config.repetition_penalty = 1.0
    return controller


def load_flow(case: Case, runtime: Runtime, controller: Any) -> Model:
    manifest = case.manifest
    transformer = Transformer(runtime, case.folder("transformer"))
    add_loras(transformer.model, case.networks.loras[0])
    return Model(
        Settings.of(manifest),
        controller,
        LanguageModel(runtime, case.folder("text_encoder"), case.folder("processor", "text_encoder")),
        transformer,
        Vae(runtime, case.folder("vae")) if manifest["vae"] else None,
        load_scheduler(case.folder("scheduler")) if manifest["scheduler"] else None,
    )


def run_pipeline(case: Case, model: Model, noise: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The text's features and the picture."""
    assert model.vae
    encoder, runtime, settings = model.text_encoder, model.transformer.runtime, model.settings
    pipeline = diffusers.QwenImageEditPlusPipeline(
        model.scheduler, model.vae.model, encoder.model, encoder.tokenizer, encoder.processor, model.transformer.model
    )
    pipeline.set_progress_bar_config(disable=True)
    # The pipeline has no arguments for its areas.
    areas = {"VAE_IMAGE_SIZE": settings.workspace_area, "CONDITION_IMAGE_SIZE": settings.encoder_area}
    with (
        patch.dict(vars(sys.modules[type(pipeline).__module__]), areas),
        encoder.model.register_forward_pre_hook(mark_picture_tokens, with_kwargs=True),
    ):
        view = resize_to_area(case.picture, case.manifest["encoder_area"])
        features, _ = pipeline.encode_prompt(case.guide, [view], device=runtime.device)
        [picture] = pipeline(
            image=[case.picture],
            prompt=case.guide,
            negative_prompt=settings.negative_prompt,
            true_cfg_scale=settings.guidance,
            width=case.workspace.width,
            height=case.workspace.height,
            num_inference_steps=settings.steps,
            latents=runtime.batch_of(pack(noise)),
        ).images
    return features[0], to_floats(picture)


def run_reference(case: Case, model: Model) -> tuple[torch.Tensor, torch.Tensor]:
    """The text's features and the picture."""
    workspace = model.encode(case.workspace)
    canvas, _ = model.draw(model.padded(workspace), workspace, case.picture, case.guide, "high", 0)
    drawn = canvas[:, : workspace.shape[1], : workspace.shape[2]]
    return model.encode_condition(case.guide, case.picture), to_floats(model.decode(drawn))


def flow_outputs(case: Case, model: Model, engine: Outputs) -> dict[str, torch.Tensor]:
    latents, tensors = transformer_inputs(case, engine), {}
    whole = run_pipeline(case, model, latents[0]) if case.networks.is_pipeline else run_reference(case, model)
    tensors["Text encoder"], tensors["Whole picture"] = whole
    if model.vae:
        tensors["VAE encoder"] = model.vae.encode(to_floats(case.workspace))
        tensors["VAE decoder"] = model.vae.decode(engine.tensors["VAE encoder"])
    tokens, grids = torch.cat([pack(latent) for latent in latents]), [grid_of(latent) for latent in latents]
    tensors["Transformer"] = unpack(
        model.transformer.predict(tokens, grids, engine.tensors["Text encoder"], SIGMA), grids[0]
    )
    return tensors


def stock_outputs(case: Case, runtime: Runtime, engine: Outputs) -> Outputs:
    # The networks of the last precision may still be held by cycles.
    gc.collect()
    tensors, texts, controller = {}, {}, None
    if case.manifest["controller"] is not None:
        controller, forced = load_controller(case, runtime), engine.texts["Whole reply"].tokens
        parts: list[Any] = [case.picture, case.query] if case.shows_picture else [case.query]
        tensors["Logits"] = controller.reply(parts, len(forced), forced).logits
        texts["Whole reply"] = as_text([controller.reply(parts, case.manifest["max_thought_tokens"])])
    if case.networks.draws:
        model = load_flow(case, runtime, controller)
        tensors |= flow_outputs(case, model, engine)
        if controller:
            texts["Whole episode"] = as_text([hop.thought for hop in model.hops(case.picture, case.query)])
    return Outputs({name: tensor.float().cpu() for name, tensor in tensors.items()}, texts)
