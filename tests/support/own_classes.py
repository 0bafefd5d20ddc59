"""A user's own pipeline and component, for stages to load."""

import diffusers


class MirrorPipeline(diffusers.FluxPipeline):
    @staticmethod
    def _unpack_latents(*args):
        return diffusers.FluxPipeline._unpack_latents(*args).flip(-1)


class NegativeVAE(diffusers.AutoencoderKL):
    def _decode(self, z, return_dict=True):
        decoded = super()._decode(z)
        decoded.sample = -decoded.sample
        return decoded


class BarePipeline(diffusers.DiffusionPipeline):
    def __init__(self, vae):
        self.register_modules(vae=vae)


class ShoutingPipeline(diffusers.FluxPipeline):
    def __call__(self, word, height, width, max_sequence_length, num_inference_steps, generator):
        sizes = {"height": height, "width": width, "max_sequence_length": max_sequence_length}
        return super().__call__(
            f"{word} sky", **sizes, num_inference_steps=num_inference_steps, generator=generator
        )


class BrokenPipeline(diffusers.FluxPipeline):
    def encode_prompt(self, *args, **kwargs):
        raise ZeroDivisionError("on purpose")
