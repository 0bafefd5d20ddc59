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
