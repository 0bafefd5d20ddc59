"""Every tested diffusers family, as a tiny stock pipeline with seeded random weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import diffusers
import numpy as np
import torch
from PIL import Image

from omnistage import Request

from . import parts

TOLERANCE = 1.001  # in `gap`'s units; a pixel may round either way

# Z-Image pads its text to a multiple of 32 tokens by itself, so one prompt is longer than that.
PROMPTS = [
    "dawn sky over sea",
    "forest",
    "night over desert mountains" + " noon forest sunset sky" * 8,
    "sunset mountains over night sea forest sky",
]
NEGATIVE_PROMPTS = [None, "desert noon sea", None, "dawn"]
STEPS = [5, 7, 6, 4]
SCALES = [3.0, 2.0, 1.0, 4.5]  # in most families, 1 turns guidance off and halves the rows


def nothing(i):
    return {}


def text(i):
    negative = NEGATIVE_PROMPTS[i % 4]
    return {"prompt": PROMPTS[i % 4]} | ({"negative_prompt": negative} if negative else {})


def prompt_only(i):
    return {"prompt": PROMPTS[i % 4]}


def embeddings(i):
    def embed(name, length):
        values = torch.randn(
            1, length, parts.WIDTH, generator=torch.Generator().manual_seed(length)
        )
        return {f"{name}_embeds": values, f"{name}_embeds_mask": torch.ones(1, length, dtype=int)}

    return {
        key: value
        for name, words in text(i).items()
        for key, value in embed(name, len(words.split())).items()
    }


def picture(seed):
    """Noise on a colour of its own: attention would average plain noise away."""
    random = np.random.default_rng(seed)
    colour, noise = random.integers(0, 192, 3), random.integers(0, 64, (16, 16, 3))
    return Image.fromarray((colour + noise).astype(np.uint8))


def one_image(i):
    return {"image": picture(i)}


def two_images(i):
    return {"image": [picture(2 * i), picture(2 * i + 1)]}


def masked_image(i):
    mask = Image.new("L", (16, 16))
    mask.paste(255, (2 * (i % 4), 0, 2 * (i % 4) + 8, 12))
    return {"image": picture(i), "mask_image": mask}


@dataclass(frozen=True)
class Family:
    title: str
    pipeline: str  # its class in diffusers
    components: Callable[[], dict[str, Any]]
    defaults: dict[str, Any] = field(default_factory=dict)
    text: Callable[[int], dict[str, Any]] = text
    images: Callable[[int], dict[str, Any]] = nothing
    guidance: str | None = "guidance_scale"  # the argument that scales it
    output: Literal["images", "video", "audio"] = "images"

    def build(self):
        """The same weights every time."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            components = self.components()
            for component in components.values():
                if isinstance(component, torch.nn.Module):
                    _randomise(component.eval())
        kind = getattr(diffusers, self.pipeline)
        if issubclass(kind, diffusers.ModularPipeline):
            (pipe := kind()).update_components(**components)
        else:
            pipe = kind(**components)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def request(self, i, **params):
        """Return request `i` for a stage `p` with our `defaults`. Only its size is constant."""
        own = {"num_inference_steps": STEPS[i % 4]}
        # Without a negative prompt, `true_cfg_scale` does nothing, and a stage refuses it.
        if self.guidance == "guidance_scale" or (self.guidance and NEGATIVE_PROMPTS[i % 4]):
            own[self.guidance] = SCALES[i % 4]
        return Request(self.text(i) | self.images(i), 100 + i, {"p": own | params})

    def stock(self, pipe, request):
        """The image, video or clip from a plain call. It reseeds torch's global generator, which
        an inline stage shares: the stage must be idle."""
        torch.manual_seed(request.seed)
        generator = torch.Generator("cpu").manual_seed(request.seed)
        arguments = self.defaults | request.inputs | request.params["p"]
        if not isinstance(pipe, diffusers.ModularPipeline):
            (made,) = pipe(**arguments, generator=generator)[0]
            return made
        if hasattr(pipe, "guider") and "guidance_scale" in arguments:
            pipe.guider = pipe.guider.new(guidance_scale=arguments.pop("guidance_scale"))
        (made,) = pipe(**arguments, generator=generator, output=pipe.blocks.outputs[0].name)
        return made


_GAINS = {
    "attn2.to_v": 2,  # or guidance would barely move a UNet
    "add_v_proj": 4,  # or, in joint attention, a few tokens of text would count for little
    "controlnet_cond_embedding": 2,  # or the control image would fade on its way in
    "conv_out": 0.5,  # or many pixels would be clipped
    "decoder.conv2.weight_g": 0.05,  # keeps audio within 1 of silence
}


def _randomise(module):
    """Stock initialisation zeroes some layers and keeps others faint, which hides their inputs."""
    for name, weight in module.named_parameters():
        if (weight == 1).all():
            continue  # a norm's gain
        deviation = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        gain = next((gain for layer, gain in _GAINS.items() if layer in name), 1)
        torch.nn.init.normal_(weight, std=gain * deviation)


def levels(made):
    """An image, a video or a clip as numbers on a pixel's scale, 255 to the unit."""
    if isinstance(made, list):
        return np.stack([levels(frame) for frame in made])
    return np.asarray(made, float) * (1 if isinstance(made, Image.Image) else 255)


def gap(a, b):
    """The largest difference between two images, videos or clips, of 255."""
    a, b = levels(a), levels(b)
    assert a.shape == b.shape
    return np.abs(a - b).max()


_SIZE = {"height": 16, "width": 16}
_LENGTH = {"max_sequence_length": parts.TEXT_LENGTH}
_IMAGE = _SIZE | _LENGTH
_UNBINNED = _IMAGE | {"use_resolution_binning": False, "clean_caption": False}
_VIDEO = _IMAGE | {"num_frames": 9}

FAMILIES = {
    "ddpm": Family("DDPM", "DDPMPipeline", parts.ddpm, text=nothing, guidance=None),
    "ddim": Family("DDIM", "DDIMPipeline", parts.ddpm, text=nothing, guidance=None),
    "sd": Family("Stable Diffusion", "StableDiffusionPipeline", parts.stable_diffusion),
    "sd-img2img": Family(
        "Stable Diffusion, image to image",
        "StableDiffusionImg2ImgPipeline",
        parts.image_to_image,
        images=one_image,
    ),
    "sd-inpaint": Family(
        "Stable Diffusion, inpainting",
        "StableDiffusionInpaintPipeline",
        parts.inpainting,
        images=masked_image,
    ),
    "sd-controlnet": Family(
        "Stable Diffusion, ControlNet",
        "StableDiffusionControlNetPipeline",
        parts.controlnet,
        images=one_image,
    ),
    "sd-controlnets": Family(
        "Stable Diffusion, two ControlNets",
        "StableDiffusionControlNetPipeline",
        parts.controlnets,
        images=two_images,
    ),
    "sd-pag": Family(
        "Stable Diffusion, PAG",
        "StableDiffusionPAGPipeline",
        parts.stable_diffusion,
        guidance="pag_scale",
    ),
    "sdxl": Family("SDXL", "StableDiffusionXLPipeline", parts.sdxl),
    "sd3": Family("Stable Diffusion 3", "StableDiffusion3Pipeline", parts.sd3, _IMAGE),
    "flux": Family("Flux", "FluxPipeline", parts.flux, _IMAGE | {"true_cfg_scale": 2.0}),
    "flux-kontext": Family(
        "Flux Kontext",
        "FluxKontextPipeline",
        parts.flux,
        _IMAGE | {"true_cfg_scale": 2.0, "max_area": 16 * 16, "_auto_resize": False},
        images=one_image,
    ),
    "qwen-image": Family(
        "Qwen-Image", "QwenImagePipeline", parts.qwen_image, _SIZE, guidance="true_cfg_scale"
    ),
    "qwen-image-edit": Family(
        "Qwen-Image-Edit",
        "QwenImageEditPlusPipeline",
        parts.qwen_image_edit,
        {"height": 128, "width": 128},
        text=embeddings,
        images=two_images,
        guidance="true_cfg_scale",
    ),
    "pixart": Family("PixArt", "PixArtSigmaPipeline", parts.pixart, _UNBINNED),
    "sana": Family("Sana", "SanaPipeline", parts.sana, _UNBINNED | {"height": 32, "width": 32}),
    "z-image": Family(
        "Z-Image", "ZImagePipeline", parts.z_image, _SIZE | {"max_sequence_length": 64}
    ),
    "animatediff": Family(
        "AnimateDiff", "AnimateDiffPipeline", parts.animatediff, {"num_frames": 2}, output="video"
    ),
    "wan": Family("Wan", "WanPipeline", parts.wan, _VIDEO, output="video"),
    "wan-two": Family(
        "Wan, two transformers", "WanPipeline", parts.wan_two_transformers, _VIDEO, output="video"
    ),
    "wan-i2v": Family(
        "Wan, image to video",
        "WanImageToVideoPipeline",
        parts.wan_image_to_video,
        _VIDEO | {"max_sequence_length": 512},  # its attention takes the last 512 tokens for text
        images=one_image,
        output="video",
    ),
    "ltx": Family(
        "LTX-Video",
        "LTXPipeline",
        parts.ltx,
        _VIDEO | {"height": 32, "width": 32, "num_frames": 3},
        output="video",
    ),
    "cogvideox": Family("CogVideoX", "CogVideoXPipeline", parts.cogvideox, _VIDEO, output="video"),
    "stable-audio": Family(
        "Stable Audio", "StableAudioPipeline", parts.stable_audio, output="audio"
    ),
    "modular-sdxl": Family("SDXL, modular", "StableDiffusionXLModularPipeline", parts.sdxl),
    "modular-flux": Family(
        "Flux, modular", "FluxModularPipeline", parts.flux, _IMAGE, text=prompt_only
    ),
    "modular-wan": Family(
        "Wan, modular",
        "WanModularPipeline",
        parts.wan,
        _VIDEO,
        guidance=None,  # in stock too, it raises at a scale of 1
        output="video",
    ),
}
