"""Computing in f32 on weights that stay in bf16. In f32 the published transformer alone would fill an 80 GB GPU."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.nn.utils.parametrize import register_parametrization

from ..stock import Runtime


class Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def is_stored_in_bf16(folder: Path) -> bool:
    def types(path: Path) -> set[str]:
        with safe_open(path, "pt") as file:
            return {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118

    return {kind for path in folder.glob("*.safetensors") for kind in types(path)} == {"BF16"}


def widened(network: Any) -> Any:
    for module in list(network.modules()):
        if isinstance(module, torch.nn.Linear):
            register_parametrization(module, "weight", Widen(), unsafe=True)
            parameters = [module.bias] if module.bias is not None else []
        else:
            parameters = list(module.parameters(recurse=False))
        for parameter in parameters:
            parameter.data = parameter.data.float()
    return network


class WidenedRuntime(Runtime):
    """It gives the results of f32, bit for bit."""

    def load_diffusers(self, architecture: Any, folder: Path) -> Any:
        return widened(self.as_stored(folder).load_diffusers(architecture, folder))

    def load_transformers(self, folder: Path) -> Any:
        return widened(self.as_stored(folder).load_transformers(folder))

    def as_stored(self, folder: Path) -> Runtime:
        return Runtime(self.device, torch.bfloat16 if is_stored_in_bf16(folder) else torch.float32)
