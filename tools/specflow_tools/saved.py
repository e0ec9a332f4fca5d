"""Fixtures that the libraries write themselves with `save_pretrained`, and what they compute from them."""

import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from .files import write_json

PROMPT = "What is in the picture?"
# The base model's head is tied to its embedding.
ADAPTERS = {
    "head": peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], modules_to_save=["model.norm"]),
    "embedding": peft.LoraConfig(r=2, target_modules=["embed_tokens"]),
    "lokr-whole": peft.LoKrConfig(r=16, alpha=24, target_modules=["v_proj"]),
    "lokr-low-rank": peft.LoKrConfig(r=1, alpha=2, target_modules=["v_proj", "up_proj"], decompose_both=True),
}
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- generation %}{{ message.content.split('</think>')[-1] | trim }}{{ eos_token }}{% endgeneration %}
{%- endfor %}
{{- strftime_now('%%') if tools is none and tools is not iterable and messages is iterable }}"""
CONVERSATION = [("system", " Be brief. "), ("system", "a < b"), ("user", "Way?"), ("assistant", "<think>So.</think>Up")]


def load(folder: Path) -> Any:
    architecture = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)


def write_vision_model(root: Path) -> None:
    """All but the weights, which stay those of `qwen3-vl`."""
    folder = root / "saved/qwen3-vl"
    transformers.AutoProcessor.from_pretrained(root / "qwen3-vl").save_pretrained(folder)
    with tempfile.TemporaryDirectory() as whole:
        load(root / "qwen3-vl").bfloat16().save_pretrained(whole)
        for name in ("config.json", "generation_config.json"):
            (folder / name).write_bytes(Path(whole, name).read_bytes())


def write_adapters(root: Path) -> None:
    tokenizer, logits = transformers.AutoTokenizer.from_pretrained(root / "qwen3"), {}
    messages = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    for name, config in ADAPTERS.items():
        torch.manual_seed(0)
        base = load(root / "qwen3")
        # PEFT would record the whole path.
        base.name_or_path = "qwen3"
        model, folder = peft.get_peft_model(base, config).eval(), root / "saved" / name
        for tensor in (tensor for tensor in model.parameters() if tensor.requires_grad):
            tensor += 0.2 * torch.randn_like(tensor)
        model.bfloat16().save_pretrained(folder, save_embedding_layers="auto" if name == "head" else False)
        (folder / "README.md").unlink(missing_ok=True)
        logits[name] = model.float()(**prompt).logits[0, -1].clone()
    save_file(logits, root / "saved/logits.safetensors")


def write_template(root: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "qwen3", bos_token="<|endoftext|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(root / "saved/template")
    messages = [{"role": role, "content": text} for role, text in CONVERSATION]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    write_json(root / "saved/expected.json", {"prompt": PROMPT, "conversation": CONVERSATION, "ids": ids})


def write_pictures(root: Path) -> None:
    picture = Image.open(root / "pictures/tall.png").convert("RGB").resize((24, 16)).quantize(16).convert("RGB")
    for name in ("picture.png", "picture.gif", "picture.bmp"):
        picture.save(root / "saved" / name)
    picture.save(root / "saved/picture.tiff", compression="tiff_lzw")
    picture.quantize(16).save(root / "saved/palette.tiff")
    picture.save(root / "saved/progressive.jpg", progressive=True, quality=95, subsampling=0)
    picture.convert("CMYK").save(root / "saved/cmyk.jpg", quality=95)
    picture.convert("L").save(root / "saved/grey.jpg", quality=95)


def write_saved(root: Path) -> None:
    for write in (write_vision_model, write_adapters, write_template, write_pictures):
        write(root)
