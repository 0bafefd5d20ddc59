"""Small videos and tones, and decoders that read MP4 and WAV back without our code."""

import io

import av
import numpy as np
import torch
from PIL import Image


def clip(height=32, width=48):
    """Red grows to the right, green downwards, and blue with time."""
    axes = (np.linspace(0, 1, size, dtype=np.float32) for size in (5, height, width))
    return np.stack(np.meshgrid(*axes, indexing="ij")[::-1], -1)


def tones(rate, *pitches):
    return 0.5 * np.sin(2 * np.pi * np.outer(pitches, np.arange(rate)) / rate)


def watch(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([f.to_ndarray(format="rgb24") for f in container.decode(video=0)]) / 255


def listen(data):
    """Channels x samples, and their rate."""
    with av.open(io.BytesIO(data)) as container:
        planar = av.AudioResampler("fltp")
        frames = [part for frame in container.decode(audio=0) for part in planar.resample(frame)]
        return np.hstack([frame.to_ndarray() for frame in frames]), frames[0].sample_rate


FORMS = {
    "pil": lambda video: [Image.fromarray(np.uint8(frame * 255)) for frame in video],
    "array": lambda video: video,
    "tensor": lambda video: torch.from_numpy(video).permute(0, 3, 1, 2),
    "bfloat16": lambda video: torch.from_numpy(video).permute(0, 3, 1, 2).bfloat16(),
}
