"""Model folders at published sizes, without weights: a stage fills them with dummy ones.

A forward costs the same whatever its weights are, so these time real models with no download.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

import omnistage.stage_configs

PAINTER = Path(omnistage.stage_configs.__file__).parent / "painter"
_SD_NOISE = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "steps_offset": 1,
}


def _clip_l() -> dict[str, Any]:
    tokenizer = transformers.CLIPTokenizer.from_pretrained(
        PAINTER / "tokenizer", model_max_length=77
    )
    config = transformers.CLIPTextConfig(
        vocab_size=49408,
        hidden_size=768,
        intermediate_size=3072,
        projection_dim=768,
        num_hidden_layers=12,
        num_attention_heads=12,
        max_position_embeddings=77,
        # The pooled output is read at the end token, so its id must be our tokenizer's.
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return {"tokenizer": tokenizer, "text_encoder": transformers.CLIPTextModel(config)}


def _vae(**options: Any) -> Any:
    return diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        **options,
    )


def _sd15() -> Any:
    return diffusers.StableDiffusionPipeline(
        **_clip_l(),
        unet=diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        vae=_vae(sample_size=512),
        scheduler=diffusers.PNDMScheduler(**_SD_NOISE, skip_prk_steps=True),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def _sdxl() -> Any:
    clip_l = _clip_l()
    wider = {"hidden_size": 1280, "intermediate_size": 5120, "projection_dim": 1280}
    deeper = {"num_hidden_layers": 32, "num_attention_heads": 20, "hidden_act": "gelu"}
    clip_g = transformers.CLIPTextConfig(**clip_l["text_encoder"].config.to_dict() | wider | deeper)
    with torch.device("cpu"):  # It cannot be built on the meta device.
        scheduler = diffusers.EulerDiscreteScheduler(**_SD_NOISE, timestep_spacing="leading")
    return diffusers.StableDiffusionXLPipeline(
        **clip_l,
        tokenizer_2=clip_l["tokenizer"],
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip_g),
        unet=diffusers.UNet2DConditionModel(
            sample_size=128,
            block_out_channels=(320, 640, 1280),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            transformer_layers_per_block=(1, 2, 10),
            attention_head_dim=(5, 10, 20),
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        ),
        vae=_vae(sample_size=1024, scaling_factor=0.13025),
        scheduler=scheduler,
    )


def _flux() -> Any:
    t5_xxl = transformers.T5Config(
        vocab_size=32128,
        d_model=4096,
        d_kv=64,
        d_ff=10240,
        num_layers=24,
        num_heads=64,
        feed_forward_proj="gated-gelu",
    )
    return diffusers.FluxPipeline(
        **_clip_l(),
        tokenizer_2=transformers.T5Tokenizer.from_pretrained(
            PAINTER / "tokenizer_2", model_max_length=512
        ),
        text_encoder_2=transformers.T5EncoderModel(t5_xxl),
        transformer=diffusers.FluxTransformer2DModel(guidance_embeds=True),
        vae=_vae(
            sample_size=1024,
            latent_channels=16,
            scaling_factor=0.3611,
            shift_factor=0.1159,
            use_quant_conv=False,
            use_post_quant_conv=False,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    )


# Each with its components' published parameter counts. The denoisers' sizes are diffusers'
# defaults, so a change in those would otherwise go unnoticed.
MODELS: dict[str, tuple[Callable[[], Any], dict[str, int]]] = {
    "sd15": (_sd15, {"unet": 859_520_964, "text_encoder": 123_060_480, "vae": 83_653_863}),
    "sdxl": (_sdxl, {"unet": 2_567_463_684, "text_encoder_2": 694_659_840, "vae": 83_653_863}),
    "flux": (
        _flux,
        {
            "transformer": 11_901_408_320,
            "text_encoder": 123_060_480,
            "text_encoder_2": 4_762_310_656,
            "vae": 83_819_683,
        },
    ),
}


def save_configs(name: str, folder: Path | str) -> None:
    """Write one of `MODELS` as a diffusers folder."""
    if name not in MODELS:
        raise ValueError(f"unknown model {name!r}: expected one of {', '.join(MODELS)}")
    build, published = MODELS[name]
    with torch.device("meta"):
        pipe = build()
    counts = {part: getattr(pipe, part).num_parameters() for part in published}
    if counts != published:
        raise RuntimeError(f"{name} has {counts} parameters, but {published} were published")

    pipe.save_config(folder)
    for part, component in pipe.components.items():
        path = Path(folder) / part
        if isinstance(component, transformers.PreTrainedModel):
            component.config.architectures = [type(component).__name__]
            component.config.save_pretrained(path)
        elif isinstance(component, diffusers.ConfigMixin):
            component.save_config(path)
        elif component is not None:
            component.save_pretrained(path)
