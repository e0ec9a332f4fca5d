"""One network of a model, loaded to be trained as a LoRA, as a whole or from scratch, and saved again."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import peft
import torch

from specflow import _native

from . import InputError
from .model_folder import LORAS, Export
from .run import Run
from .scratch import new_language_model, new_transformer

# Every linear layer below these modules gets a LoRA.
ADAPTED = {"transformer": "transformer_blocks.", "controller": "model.language_model.layers."}


class Trainable(torch.nn.Module):
    def __init__(self, run: Run, part: str, weights: str) -> None:
        """`weights` is one of the choices of `--weights`, or `frozen`."""
        super().__init__()
        self.part, self.weights = part, weights
        network = load(run, part, weights).requires_grad_(weights in ("all", "scratch"))
        if run.options.recomputes and weights != "frozen":
            if part == "transformer":
                network.enable_gradient_checkpointing()
            else:
                network.activation_checkpointing_enable()
        self.network = self.adapted = network.train(weights != "frozen")
        if weights == "lora":
            linears = (name for name, module in network.named_modules() if isinstance(module, torch.nn.Linear))
            targets, rank = [name for name in linears if name.startswith(ADAPTED[part])], run.options.lora_rank
            # This changes `network` in place.
            self.adapted = peft.get_peft_model(
                network, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets)
            )

    def export(self, export: Export) -> None:
        if self.weights == "lora":
            export.add_lora(self.part, self.save_lora)
        elif self.weights != "frozen":
            export.replace(self.part, self.save_whole)

    def save_lora(self, folder: Path) -> None:
        self.adapted.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)

    def save_whole(self, folder: Path) -> None:
        """Rounds the weights in place, to what the engine runs."""
        for parameter in self.network.parameters():
            parameter.data, parameter.grad = parameter.data.bfloat16(), None
        self.network.save_pretrained(folder)


def load(run: Run, part: str, weights: str) -> Any:
    folder = run.model.part(part)
    if not (folder / "config.json").is_file():
        raise InputError(
            f"{folder} has no config.json: training needs the {part} as a diffusers or transformers folder"
        )
    if weights == "scratch":
        return (new_transformer if part == "transformer" else new_language_model)(folder).to(run.runtime.device)
    runtime = replace(run.runtime, dtype=torch.float32) if weights == "all" else run.runtime
    if part == "transformer":
        network = runtime.load_diffusers(diffusers.QwenImageTransformer2DModel, folder)
    else:
        network = runtime.load_transformers(folder)
    for name in getattr(run.model.manifest, LORAS[part]) if part in LORAS else []:
        path, strength = _native.parse_lora(name)
        if strength != 1 or not ((adapter := run.model.locate(str(path))) / "adapter_config.json").is_file():
            raise InputError(
                f"the {part} has the LoRA {name}, and training goes on only from PEFT folders at strength 1"
            )
        network = peft.PeftModel.from_pretrained(network, adapter).merge_and_unload()
    return network
