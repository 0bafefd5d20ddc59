"""Scores the quick start's writer and painter, and draws the README's contact sheet.

python -m training.report
"""

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from omnistage import SyncOrchestrator

from .landscapes import KINDS, SIZE, caption
from .pixel_check import detail, read
from .sentences import HELD_OUT, TUNING

with SyncOrchestrator("quickstart") as omni:
    for name, sentences in {"tuning": TUNING, "held out": HELD_OUT}.items():
        skies = terrains = both = 0
        for sentence, sky, terrain in sentences:
            words = omni.generate(sentence, outputs=["caption"])["caption"].value.split()
            skies += words[0] == sky
            terrains += words[-1] == terrain
            both += (words[0], words[-1]) == (sky, terrain)
        print(f"{len(sentences)} {name}: sky {skies}, terrain {terrains}, both {both}")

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
