"""Batched streams get the probabilities that silero's own wrapper gives each alone."""

import asyncio
import threading

import numpy as np
import pytest
import torch

from omnistage import Audio
from omnistage.orchestrator.session.detection.detector import Detector, Stream
from tests.support.live import speech

pytestmark = pytest.mark.anyio


def stock(samples):
    threads = torch.get_num_threads()
    from silero_vad import load_silero_vad

    torch.set_num_threads(threads)
    model, frames = load_silero_vad(onnx=True), torch.tensor(samples).unfold(0, 512, 512)
    return [float(model(frame, 16_000)) for frame in frames]


async def test_streams_share_each_call_off_the_loop_and_equal_stock():
    detector, calls = Detector(), []
    await detector.load()
    run = detector._model.run

    def counted(names, inputs):
        calls.append((len(inputs["input"]), threading.current_thread()))
        return run(names, inputs)

    detector._model.run = counted
    clips = [speech("short", 1, 16_000), speech("long", 0, 16_000), speech("long", 1, 44_100)]
    found, sent = [[] for _ in clips], []
    for clip, own, size in zip(clips, found, (320, 10**6, 777), strict=True):
        stream = Stream(lambda *result, own=own: own.append(result), pytest.fail)
        pieces = np.split(clip.samples, range(size, len(clip.samples), size))
        sent += [detector.send(stream, Audio(piece, clip.sample_rate)) for piece in pieces]
    await asyncio.gather(*sent)
    detector.close()
    for clip, own in zip(clips, found, strict=True):
        samples = np.concatenate([part for part, _ in own])
        assert len(samples) == pytest.approx(clip.seconds * 16_000, abs=32)
        assert np.abs(samples - clip.mono(16_000)[: len(samples)]).max() < 1e-5
        assert [p for _, some in own for p in some] == pytest.approx(stock(samples), abs=1e-4)
    assert np.mean([size for size, _ in calls]) > 2
    assert threading.current_thread() not in {thread for _, thread in calls}
