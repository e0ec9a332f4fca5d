"""The stock networks behind small interfaces that take and give one unbatched f32 item."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions, calculate_shift
from PIL import Image

from .files import Json, read_json

Grid = tuple[int, int]


def set_up() -> None:
    torch.set_grad_enabled(False)
    # cuDNN would otherwise run f32 convolutions with 10-bit mantissas.
    torch.backends.cudnn.allow_tf32 = False
    silence_libraries()


def silence_libraries() -> None:
    for library in (diffusers.utils, transformers.utils):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()


def architecture_of(folder: Path) -> Any:
    return getattr(transformers, read_json(folder / "config.json")["architectures"][0])


@dataclass(frozen=True)
class Runtime:
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    def load_diffusers(self, architecture: Any, folder: Path) -> Any:
        return architecture.from_pretrained(folder, torch_dtype=self.dtype).to(self.device)

    def load_transformers(self, folder: Path) -> Any:
        return architecture_of(folder).from_pretrained(folder, dtype=self.dtype).to(self.device)

    def batch_of(self, item: torch.Tensor) -> torch.Tensor:
        return item[None].to(self.device, self.dtype)


def mark_picture_tokens(model: Any, args: tuple[Any, ...], kwargs: Json) -> tuple[tuple[Any, ...], Json]:
    """diffusers leaves this argument out, and Qwen2.5-VL then silently gives pictures the positions of text."""
    return args, kwargs | {"mm_token_type_ids": (kwargs["input_ids"] == model.config.image_token_id).int()}


class StillProcessor(transformers.Qwen2VLProcessor):
    """Does without the video processor, which would need torchvision."""

    def check_argument_for_proper_class(self, argument_name: str, argument: object) -> None:
        pass


@dataclass(frozen=True)
class Reply:
    prompt_ids: list[int]
    tokens: list[int]
    text: str
    logits: torch.Tensor


def load_image_processor(folder: Path) -> Any:
    # The default one resizes with torchvision, which is not bit-equal to Pillow.
    return transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)


def load_processor(folder: Path) -> Any:
    """A tokenizer, inside a processor if the model sees pictures."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if (template := folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json(template)["chat_template"]
    if not (folder / "preprocessor_config.json").exists():
        return tokenizer
    return StillProcessor(load_image_processor(folder), tokenizer, chat_template=tokenizer.chat_template)


class LanguageModel:
    def __init__(self, runtime: Runtime, folder: Path, processor_folder: Path | None = None) -> None:
        self.model = runtime.load_transformers(folder)
        self.processor = load_processor(processor_folder or folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)

    def inputs(self, text: str, pictures: Sequence[Image.Image]) -> Any:
        if pictures:
            inputs = self.processor(text=[text], images=pictures, return_tensors="pt", return_mm_token_type_ids=True)
        else:
            inputs = self.tokenizer([text], return_tensors="pt", return_token_type_ids=False)
        return inputs.to(self.model.device)

    def features(self, text: str, pictures: Sequence[Image.Image]) -> torch.Tensor:
        """The last layer, after the final norm."""
        return self.model.base_model(**self.inputs(text, pictures), use_cache=False).last_hidden_state[0].float()

    def reply(self, parts: Sequence[str | Image.Image], max_tokens: int, forced: Sequence[int] = ()) -> Reply:
        """The greedy answer to one user turn, or the logits along the `forced` tokens."""
        pictures = [part for part in parts if not isinstance(part, str)]
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        turn = {"role": "user", "content": content if pictures else "".join(map(str, parts))}
        prompt = self.tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
        inputs = self.inputs(prompt, pictures)
        prompt_ids = inputs["input_ids"][0].tolist()
        output = self.model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            prefix_allowed_tokens_fn=(lambda _, ids: [forced[len(ids) - len(prompt_ids)]]) if forced else None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, len(prompt_ids) :].tolist()
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return Reply(prompt_ids, tokens, text, torch.cat(output.logits).float())


class Transformer:
    def __init__(self, runtime: Runtime, folder: Path) -> None:
        self.runtime = runtime
        self.model = runtime.load_diffusers(diffusers.QwenImageTransformer2DModel, folder)

    def predict(self, tokens: torch.Tensor, grids: Sequence[Grid], text: torch.Tensor, sigma: float) -> torch.Tensor:
        """The output for the target, which is the first of `grids`."""
        output = self.model(
            hidden_states=self.runtime.batch_of(tokens),
            encoder_hidden_states=self.runtime.batch_of(text),
            timestep=self.runtime.batch_of(torch.tensor(sigma)),
            img_shapes=[[(1, *grid) for grid in grids]],
        )
        return output.sample[0, : grids[0][0] * grids[0][1]].float()


class Vae:
    """Between [3, H, W] floats and normalised [16, H / 8, W / 8] latents."""

    def __init__(self, runtime: Runtime, folder: Path) -> None:
        self.runtime = runtime
        self.model = runtime.load_diffusers(diffusers.AutoencoderKLQwenImage, folder)
        statistics = [self.model.config.latents_mean, self.model.config.latents_std]
        self.mean, self.deviation = torch.tensor(statistics, device=runtime.device)[..., None, None]

    def encode(self, floats: torch.Tensor) -> torch.Tensor:
        latent = self.model.encode(self.runtime.batch_of(floats[:, None])).latent_dist.mode()[0, :, 0]
        return (latent - self.mean) / self.deviation

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        """Taken from inside the stock `decode`, before it clamps."""
        latent = latent.to(self.runtime.device) * self.deviation + self.mean
        unclamped = []
        with self.model.decoder.register_forward_hook(lambda _module, _inputs, output: unclamped.append(output)):
            self.model.decode(self.runtime.batch_of(latent[:, None]))
        return unclamped[0][0, :, 0].float()


def pack(latent: torch.Tensor) -> torch.Tensor:
    """[..., C, H, W] to a token for each 2 x 2 patch."""
    return torch.nn.functional.pixel_unshuffle(latent, 2).flatten(-2).mT


def grid_of(latent: torch.Tensor) -> Grid:
    return latent.shape[-2] // 2, latent.shape[-1] // 2


def unpack(tokens: torch.Tensor, grid: Grid) -> torch.Tensor:
    return torch.nn.functional.pixel_shuffle(tokens.mT.unflatten(-1, grid), 2)


def resize_to_area(picture: Image.Image, area: int) -> Image.Image:
    return picture.resize(calculate_dimensions(area, picture.width / picture.height), Image.Resampling.LANCZOS)


def load_scheduler(folder: Path, **overrides: object) -> Any:
    return diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(folder, **overrides)


def scheduled_sigmas(scheduler: Any, tokens: int, steps: int) -> list[float]:
    """The sigmas that the edit pipeline asks its scheduler for, and the closing zero."""
    config = scheduler.config
    mu = calculate_shift(
        tokens, config.base_image_seq_len, config.max_image_seq_len, config.base_shift, config.max_shift
    )
    scheduler.set_timesteps(sigmas=[1 - step / steps for step in range(steps)], mu=mu)
    return scheduler.sigmas.tolist()
