"""Serves every family, and prints the table for docs/reference/diffusion.md."""

from unittest import mock

from . import FAMILIES
from .sweep import HEADING, swept

print(HEADING)
with mock.patch(
    "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus.VAE_IMAGE_SIZE", 256**2
):
    for name in FAMILIES:
        print(swept(name), flush=True)
