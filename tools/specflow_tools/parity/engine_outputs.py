"""The engine's side. Its outputs are also the later parts' inputs on all sides, so that errors do not add up."""

import torch

from specflow.pictures import as_image, as_pixels

from ..episode import hop_noise
from ..network_cases import SIGMA
from ..pictures import to_floats
from .case import Case, Outputs, Text

# A shape, and the bytes of f32 values.
Array = tuple[list[int], bytes]


def as_array(tensor: torch.Tensor) -> Array:
    return list(tensor.shape), tensor.float().contiguous().numpy().tobytes()


def as_tensor(array: Array) -> torch.Tensor:
    return torch.frombuffer(bytearray(array[1]), dtype=torch.float32).view(array[0])


def transformer_inputs(case: Case, engine: Outputs) -> list[torch.Tensor]:
    """The latent that is being drawn, and then its references."""
    latent = engine.tensors.get("VAE encoder", to_floats(case.workspace))
    return [hop_noise(latent.shape, 0, 0), latent] if case.from_noise else [latent]


def engine_outputs(case: Case) -> Outputs:
    networks, outputs, picture = case.networks, Outputs(), as_pixels(case.picture)
    tensors, noises = outputs.tensors, []
    if networks.draws:
        tensors["Text encoder"] = as_tensor(text := networks.encode_text(case.guide, picture))
        if case.manifest["vae"]:
            latent, pixels = networks.run_vae(as_pixels(case.workspace))
            tensors |= {"VAE encoder": as_tensor(latent), "VAE decoder": as_tensor(pixels)}
        latents = transformer_inputs(case, outputs)
        tensors["Transformer"] = as_tensor(networks.predict(list(map(as_array, latents)), text, SIGMA))
        if case.from_noise:
            noises = [as_array(hop_noise(latents[0].shape, 0, hop)) for hop in range(case.manifest["max_hops"])]
        tensors["Whole picture"] = to_floats(as_image(networks.edit(case.guide, picture, next(iter(noises), None))))
    if case.manifest["controller"] is not None:
        reply, tokens, logits = networks.generate(case.query, picture if case.shows_picture else None)
        tensors["Logits"] = as_tensor(logits)
        outputs.texts["Whole reply"] = Text(reply, tokens, tensors["Logits"])
        if networks.draws:
            thoughts, logits = networks.episode(case.query, picture, noises)
            # Decoding is greedy, so the logits tell the tokens.
            tokens = as_tensor(logits).argmax(1).tolist()
            outputs.texts["Whole episode"] = Text("\n".join(thoughts), tokens, as_tensor(logits))
    return outputs
