"""A pipeline that returns four nested pictures for one."""

from diffusers import FluxPipeline


class Layered(FluxPipeline):
    def __call__(self, prompt: str, num_inference_steps: int = 2, generator=None):
        made = super().__call__(
            prompt,
            height=32,
            width=32,
            num_inference_steps=num_inference_steps,
            max_sequence_length=8,
            generator=generator,
        )
        made.images = [[made.images[0].rotate(90 * turn) for turn in range(4)]]
        return made
