"""The configs of the networks, tiny and as published, in the dialect of the published files."""

from dataclasses import dataclass

import numpy as np

from .files import Json
from .vocabulary import EMBEDDING_ROWS, special_id

LATENT_CHANNELS = 16
SCHEDULER: Json = {
    "use_dynamic_shifting": True,
    "time_shift_type": "exponential",
    "base_image_seq_len": 256,
    "max_image_seq_len": 8192,
    "base_shift": 0.5,
    "max_shift": 0.9,
    "shift_terminal": 0.02,
}


@dataclass(frozen=True)
class Shapes:
    transformer: Json
    vae: Json
    text_encoder: Json
    controller: Json
    # The least and the most pixels that the controller's processor lets a picture have.
    controller_areas: tuple[int, int]


def decoder(width: int, mlp: int, layers: int, heads: int, kv_heads: int, theta: float, **more: object) -> Json:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "rope_theta": theta,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "vocab_size": EMBEDDING_ROWS,
        "bos_token_id": special_id("endoftext"),
        "eos_token_id": special_id("im_end"),
    } | more


def tower(width: int, mlp: int, depth: int, heads: int, **more: object) -> Json:
    sizes: Json = {"hidden_size": width, "intermediate_size": mlp, "depth": depth, "num_heads": heads}
    return sizes | {"in_channels": 3, "temporal_patch_size": 2, "spatial_merge_size": 2} | more


def language_model(family: str, architecture: str, fields: Json) -> Json:
    return {"model_type": family, "architectures": [architecture], "tie_word_embeddings": False} | fields


def picture_tokens() -> Json:
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    return {f"{role}_token_id": special_id(name) for role, name in names.items()}


def qwen25_vl(text: Json, section: list[int], vision: Json) -> Json:
    vision = vision | {"patch_size": 14, "window_size": 112, "hidden_act": "silu", "tokens_per_second": 2}
    fields = {
        "rope_scaling": {"rope_type": "default", "mrope_section": section},
        "vision_config": vision | {"out_hidden_size": text["hidden_size"]},
    }
    return language_model("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", text | fields | picture_tokens())


def qwen3_vl(text: Json, section: list[int], vision: Json) -> Json:
    rope = {"rope_type": "default", "mrope_section": section, "mrope_interleaved": True}
    vision = vision | {"patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "out_hidden_size": text["hidden_size"]}
    fields = {"text_config": text | {"rope_scaling": rope}, "vision_config": vision}
    return language_model("qwen3_vl", "Qwen3VLForConditionalGeneration", fields | picture_tokens())


def mmdit(layers: int, heads: int, axes: list[int], text_width: int) -> Json:
    return {
        "num_layers": layers,
        "num_attention_heads": heads,
        "attention_head_dim": sum(axes),
        "axes_dims_rope": axes,
        "joint_attention_dim": text_width,
    }


def vae(base_width: int) -> Json:
    random = np.random.default_rng(0)
    return {
        "base_dim": base_width,
        "z_dim": LATENT_CHANNELS,
        "latents_mean": random.uniform(-1, 1, LATENT_CHANNELS).round(4).tolist(),
        "latents_std": random.uniform(1.1, 3.3, LATENT_CHANNELS).round(4).tolist(),
    }


def tiny() -> Shapes:
    """The RoPE bases are small because at the published ones a short prompt would not turn the column's pairs."""
    return Shapes(
        transformer=mmdit(layers=2, heads=1, axes=[16, 56, 56], text_width=64),
        vae=vae(base_width=8),
        text_encoder=qwen25_vl(
            decoder(width=64, mlp=108, layers=2, heads=2, kv_heads=1, theta=20.0),
            section=[4, 6, 6],
            vision=tower(width=80, mlp=108, depth=3, heads=1, fullatt_block_indexes=[1]),
        ),
        controller=qwen3_vl(
            decoder(width=56, mlp=76, layers=3, heads=4, kv_heads=2, theta=100.0, head_dim=32),
            section=[8, 4, 4],
            vision=tower(width=72, mlp=92, depth=3, heads=1, deepstack_visual_indexes=[0, 1])
            | {"num_position_embeddings": 49},
        ),
        controller_areas=(16384, 20480),
    )


def tiny_transformer_2511() -> Json:
    return mmdit(layers=2, heads=2, axes=[4, 14, 14], text_width=64) | {"zero_cond_t": True}


def tiny_deep_transformer() -> Json:
    return mmdit(layers=6, heads=1, axes=[4, 14, 14], text_width=64)


def tiny_text_models() -> dict[str, Json]:
    qwen2 = decoder(width=64, mlp=44, layers=2, heads=2, kv_heads=1, theta=1e3)
    qwen3 = decoder(width=24, mlp=52, layers=2, heads=2, kv_heads=1, theta=1e6, head_dim=128, tie_word_embeddings=True)
    llama = decoder(width=32, mlp=60, layers=2, heads=2, kv_heads=2, theta=5e2, head_dim=64, rms_norm_eps=1e-5)
    return {
        "qwen2": language_model("qwen2", "Qwen2ForCausalLM", qwen2),
        "qwen3": language_model("qwen3", "Qwen3ForCausalLM", qwen3),
        "llama": language_model("llama", "LlamaForCausalLM", llama),
    }


def published(layers: int | None = None, whole_vocabulary: bool = True) -> Shapes:
    """Qwen-Image-Edit-2509 and Qwen3-VL-8B, with every stack of blocks cut to `layers` if that is given."""
    encoder_rows, controller_rows = (152064, 151936) if whole_vocabulary else (EMBEDDING_ROWS, EMBEDDING_ROWS)
    encoder_depth, controller_depth = layers or 32, layers or 27
    full_blocks = [block for block in (7, 15, 23, 31) if block < encoder_depth]
    deepstack = [block for block in (8, 16, 24) if block < controller_depth] or [0]
    return Shapes(
        transformer=mmdit(layers=layers or 60, heads=24, axes=[16, 56, 56], text_width=3584),
        vae=vae(base_width=96),
        text_encoder=qwen25_vl(
            decoder(width=3584, mlp=18944, layers=layers or 28, heads=28, kv_heads=4, theta=1e6)
            | {"vocab_size": encoder_rows},
            section=[16, 24, 24],
            vision=tower(width=1280, mlp=3420, depth=encoder_depth, heads=16, fullatt_block_indexes=full_blocks),
        ),
        controller=qwen3_vl(
            decoder(width=4096, mlp=12288, layers=layers or 36, heads=32, kv_heads=8, theta=5e6, head_dim=128)
            | {"vocab_size": controller_rows},
            section=[24, 20, 20],
            vision=tower(width=1152, mlp=4304, depth=controller_depth, heads=16, deepstack_visual_indexes=deepstack)
            | {"num_position_embeddings": 2304},
        ),
        controller_areas=(65536, 16777216),
    )
