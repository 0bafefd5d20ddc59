"""voice_chat, storyboard and best_of_n, as shipped, with real weights."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from diffusers import FluxPipeline
from transformers import pipeline

from omnistage import Audio, InvalidRequest, ItemDone, SyncOrchestrator, TextDelta
from omnistage.stage_configs.storyboard import scenes
from omnistage.stage_configs.voice_chat import Voice
from tests.support import PAINTER, distance
from training.pixel_check import read

STORY = [
    "We set sail at dawn.",
    "By midday our camels were crossing the sand.",
    "Dr. Hale reached the snowy summit at sunset.",
    "That night we slept among the pines, under the stars.",
]


def painted(prompt, seed):
    stock = FluxPipeline.from_pretrained(PAINTER)
    generator = torch.Generator().manual_seed(seed)
    sizes = {"height": 64, "width": 64, "max_sequence_length": 8}
    return stock(prompt, num_inference_steps=3, generator=generator, **sizes).images[0]


def words(text):
    return re.findall(r"[a-z]+", text.lower())


def test_a_story_is_cut_into_at_most_so_many_scenes_and_loses_no_word():
    assert scenes("\r\n".join(STORY), 9) == STORY
    assert scenes(" ".join(STORY), 2) == [" ".join(STORY[:2]), " ".join(STORY[2:])]
    with pytest.raises(InvalidRequest, match="empty"):
        scenes(" \n", 4)


@pytest.mark.system
def test_storyboard_paints_its_scenes_in_one_batch_and_lays_them_on_a_sheet():
    with SyncOrchestrator("storyboard") as omni:
        result = omni.generate(" ".join(STORY), seed=7)
    pictures = [output.images[0] for output in result["painter"]]
    kinds = [("dawn", "sea"), ("noon", "desert"), ("sunset", "mountains"), ("night", "forest")]
    assert [read(picture) for picture in pictures] == kinds
    assert result.stats["writer"].largest_batch == 4 and result.stats["painter"].largest_batch > 1
    assert [output.seeds for output in result["painter"]] == [[7], [8], [9], [10]]
    assert distance(pictures[2], painted("sunset sky over mountains", 9)) <= 1
    sheet = np.asarray(result["sheet"].value)
    second = sheet[12:268:4, 280:536:4]
    assert np.array_equal(second, pictures[1]) and sheet[272:330].min() < 64  # and its title


@pytest.mark.system
def test_best_of_n_keeps_the_picture_that_the_stock_judge_prefers():
    prompt = "sunset sky over mountains"
    with SyncOrchestrator("best_of_n") as omni:
        result = omni.generate(prompt, seed=1)
        model = omni.config.stages["judge"].model
    best, judge = result["best"].value, pipeline("zero-shot-image-classification", model=model)
    pictures = [painted(prompt, seed) for seed in range(1, 5)]
    scores = [judge(picture, candidate_labels=[prompt])[0]["score"] for picture in pictures]
    assert best["scores"] == pytest.approx(scores, rel=0.02) and max(scores) > 2 * min(scores)
    assert best["seed"] == 1 + np.argmax(scores) and result.stats["judge"].largest_batch > 1
    assert distance(best["image"], pictures[np.argmax(scores)]) <= 1


@pytest.mark.system
def test_voice_chat_hears_a_question_and_speaks_while_it_is_still_writing():
    question = Voice("en_US-john-medium")("Why is the sky blue?", steady=True)
    # The first sentence is short and the others are long, so the voice has ample time for it.
    sentences = r"The sky looks blue by day\.( [A-Z][a-z ]{150,170}[a-z]{3}\.){4}"
    five = {"regex": sentences, "max_tokens": 800}
    params = {"writer": five, "voice": {"steady": True}}  # Whisper can mishear Piper's noise.
    with SyncOrchestrator("voice_chat") as omni:
        with omni.stream({"audio": question}, params=params) as events:
            *events, result = events
        clips = [event for event in events if isinstance(event, ItemDone)]
        heard = omni.generate({"audio": clips[0].output.value}, outputs=["listener"])
        typed = omni.generate("Say hello.", params={"writer": {"max_tokens": 8}})
    assert words(result["listener"].text) == words("why is the sky blue")
    last_delta = max(at for at, event in enumerate(events) if isinstance(event, TextDelta))
    assert len(clips) == 5 and events.index(clips[0]) < last_delta
    assert result["answer"].value == Audio.join(clip.output.value for clip in clips)
    said, understood = words(result["writer"].text.split(".")[0]), words(heard["listener"].text)
    assert len(set(said) & set(understood)) >= 0.7 * len(set(said))
    assert typed.skipped == ["listener"] and typed["answer"].value.seconds > 0.3


@pytest.mark.system
def test_voice_chat_runs_from_the_command_line(tmp_path):
    (tmp_path / "q.wav").write_bytes(Voice("en_US-john-medium")("Say hello.", steady=True).wav())
    command = ["run", "voice_chat", "--file", "audio=q.wav", "--out", "o"]
    command += ["--set", "writer.defaults.max_tokens=12"]
    subprocess.run([sys.executable, "-m", "omnistage", *command], cwd=tmp_path, check=True)
    stages = json.loads((tmp_path / "o/manifest.jsonl").read_text())["stages"]
    assert words(stages["listener"]["text"]) == ["say", "hello"]
    assert Audio.read(tmp_path / "o" / stages["answer"]["value"]).seconds > 0.5
