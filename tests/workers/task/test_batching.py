"""Every family's `generate` equals stock: alone, batched, joining late, and after a crash."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import pipeline

from omnistage import Audio, Chunk, SyncOrchestrator, TextDelta
from tests.support import ROOT, eventually, loads, pids, together
from tests.support.audio import spoken_sentences
from tests.support.generators import FAMILIES, Family, assert_output, cases, saved
from tests.support.task import SPEECH, assert_same

pytestmark = pytest.mark.system
WHISPER = "openai/whisper-tiny"
STREAMS_SOUND = {"csm", "dia", "musicgen", "vibevoice", "pocket_tts", "higgs", "qwen3_omni"}


def whisper(long=False, **params):
    def request(i):
        first, second = spoken_sentences()
        pause = [Audio(np.zeros(22_050 * 26), 22_050), second] * (long and i == 1)
        clip = Audio.join([[first, second], [second, first, *pause], [second]][i])
        return {"audio": clip}, {"language": "en", **params}

    def stock(model, i, seed):
        inputs, settings = request(i)
        transcribe = pipeline(SPEECH, model)
        torch.manual_seed(seed)
        return transcribe(inputs["audio"].mono(16_000), **settings)

    return Family(SPEECH, None, request, stock)


WHISPERS = {
    "whisper sampling": whisper(temperature=0.9),
    "whisper beams": whisper(num_beams=3),
    "whisper long, with timestamps": whisper(long=True, num_beams=1, return_timestamps=True),
}


@pytest.mark.parametrize("name", [*cases(), *WHISPERS])
def test_a_family_equals_stock_however_its_requests_meet(name, tmp_path):
    family = (FAMILIES | WHISPERS)[name]
    model = saved(name, tmp_path) if family.save else WHISPER
    stock = functools.cache(lambda i: family.stock(model, i, 10 + i))

    def request(i):
        inputs, params = family.request(i)
        return inputs | params | {"seed": 10 + i}

    def check(i, result, stacked):
        assert_output(result["t"], stock(i))
        if "chunks" in stock(i):
            assert_same(result["t"].value["chunks"], stock(i)["chunks"])
        counts = result.stats["t"].counts
        assert counts["steps"] > 5 and (counts["stacked_steps"] >= 4) == stacked

    stage = {
        "type": "task",
        "model": model,
        "task": family.task,
        "env": {"SIGNALS": str(tmp_path)},
        "worker_extension": f"{ROOT}/tests/support/interruptions.py:Interruptions",
    }
    with SyncOrchestrator({"stages": {"t": stage}}) as omni, ThreadPoolExecutor() as pool:
        assert omni.health()["t"][0].mode == ("linear" if name == "bark" else "layers")
        check(0, omni.generate(request(0)), stacked=False)

        for i, result in enumerate(together(omni, [*map(request, range(3))])):
            check(i, result, stacked=True)

        (tmp_path / "hold").write_text("4")
        early = pool.submit(omni.generate, request(1))
        eventually((tmp_path / "hold.done").exists)
        late = pool.submit(omni.generate, request(0))
        eventually(lambda: loads(omni, "t") == [2])
        (tmp_path / "hold.done").unlink()
        check(1, early.result(), stacked=True)
        check(0, late.result(), stacked=True)

        before = pids(omni, "t")
        (tmp_path / "die").write_text(str(early.result().stats["t"].counts["steps"] - 1))
        with omni.stream(request(1)) as events:
            *events, result = events
        check(1, result, stacked=False)
        assert pids(omni, "t") != before

    if family.task == SPEECH:
        deltas = [event.text for event in events if isinstance(event, TextDelta)]
        assert "".join(deltas) == result["t"].text
    if name in STREAMS_SOUND:
        chunks = [event.value for event in events if isinstance(event, Chunk)]
        whole = result["t"].audio.samples
        np.testing.assert_allclose(Audio.join(chunks).samples, whole, atol=1e-4 * abs(whole).max())
