"""New networks in the shape of a config. Their attention starts out pointing at each cell's four neighbours.

Grid tasks are made of local rules, which a small network takes far longer to find by itself.
"""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from ..stock import architecture_of

NEIGHBOURS = [(-1, 0), (1, 0), (0, -1), (0, 1)]
# Slower rotations hardly tell a neighbour from the cell itself.
LEAST_RATE = 0.05


def pointing_at(offset: tuple[int, int], row_width: int, column_width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Biases for a query and a key, as complex pairs, with which rotary attention peaks at this offset."""
    rows, columns = (1e4 ** (-torch.arange(0, width, 2) / width) for width in (row_width, column_width))
    size = (torch.cat([rows, columns]) > LEAST_RATE).float()
    return torch.polar(size, torch.cat([rows * offset[0], columns * offset[1]])), torch.polar(size, 0 * size)


@torch.no_grad()
def new_transformer(folder: Path) -> Any:
    architecture = diffusers.QwenImageTransformer2DModel
    network = architecture.from_config(architecture.load_config(folder))
    heads, (frames, *grid_axes) = network.config.num_attention_heads, network.config.axes_dims_rope
    for depth, block in enumerate(network.transformer_blocks):
        for modulation in (block.img_mod[1], block.txt_mod[1]):
            modulation.weight.zero_()
            modulation.bias.zero_()
            # Shift, scale and gate, twice. Gates at zero would stop all gradients.
            modulation.bias.view(6, -1)[2::3] = 0.5
        attention = block.attn
        # Every third block leaves a head free to read the text.
        free_head = depth // 3 % heads if depth % 3 == 0 else None
        for head, offset in zip(range(heads), NEIGHBOURS, strict=False):
            for linear, bias in zip((attention.to_q, attention.to_k), pointing_at(offset, *grid_axes), strict=True):
                if head != free_head:
                    linear.bias.view(heads, -1)[head, frames:] = 4 * torch.view_as_real(bias).flatten()
        attention.norm_q.weight.fill_(2.5)
        attention.norm_k.weight.fill_(2.5)
    # It starts by leaving the workspace as it is.
    for parameter in (network.proj_out.weight, network.proj_out.bias, network.norm_out.linear.weight):
        parameter.zero_()
    network.img_in.weight.mul_(3)
    return network


@torch.no_grad()
def new_language_model(folder: Path) -> Any:
    network = architecture_of(folder)(transformers.AutoConfig.from_pretrained(folder)).float()
    tower = getattr(network.base_model, "visual", None)
    for attention in (block.attn for block in (tower.blocks if tower else [])):
        biases = attention.qkv.bias.view(3, attention.num_heads, -1)
        half = biases.shape[-1] // 2
        for head, offset in zip(range(attention.num_heads), NEIGHBOURS, strict=False):
            for role, bias in enumerate(pointing_at(offset, half, half)):
                biases[role, head] = 5 * torch.cat([bias.real, bias.imag])
    return network
