"""Scores the embedded painter on the stock pipeline, and draws the README's contact sheet.

python -m training.report
"""

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from .landscapes import KINDS, SIZE, caption
from .pixel_check import detail, read

pipe = DiffusionPipeline.from_pretrained("stage_configs/painter")
pipe.set_progress_bar_config(disable=True)
kinds = KINDS * 10
for steps in (1, 2, 3, 4, 5, 6, 8, 16):
    images = pipe(
        [caption(*kind) for kind in kinds],
        generator=[torch.Generator().manual_seed(seed) for seed in range(len(kinds))],
        num_inference_steps=steps,
        height=SIZE,
        width=SIZE,
        max_sequence_length=8,
    ).images
    found = np.mean([read(image) == kind for image, kind in zip(images, kinds, strict=True)])
    print(
        f"{steps} steps: found {found:.1%}, detail {np.mean(list(map(detail, images, kinds))):.3f}"
    )
    if steps == 3:
        sheet = Image.new("RGB", (8 * SIZE, 2 * SIZE))
        for index, image in enumerate(images[:16]):
            sheet.paste(image, (index % 8 * SIZE, index // 8 * SIZE))
        sheet.resize((12 * SIZE, 3 * SIZE), Image.Resampling.BICUBIC).save("docs/painter.png")
