"""The Playground against `omnistage serve voice_chat`, with real models and a fake microphone."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from omnistage import Audio
from omnistage.stage_configs.voice_chat import Voice
from tests.support import eventually
from tests.support.browser import (
    answers,
    chromium,
    expect_done,
    opened_page,
    output,
    press,
    questions,
    run,
    sent_by,
)
from tests.support.server import embedded, serving_voice_chat

pytestmark = pytest.mark.system
KEY = "open,sesame/?>=~"  # A subprotocol cannot hold these characters.
FRANCE, ITALY = (re.compile(name, re.IGNORECASE) for name in ("capital of France", "Italy"))


@pytest.fixture(scope="module")
def microphone(tmp_path_factory):
    """Return a function that sets what the microphone hears: texts, and seconds of silence."""
    file, voice = tmp_path_factory.mktemp("microphone") / "speech.wav", Voice("en_US-john-medium")
    rate = voice("Hello.").sample_rate

    def clip(part):
        if isinstance(part, str):
            return voice(part, steady=True)
        return Audio(np.zeros(round(part * rate)), rate)

    def say(*parts):
        file.write_bytes(Audio.join(map(clip, (0.5, *parts, 2))).wav())
        return file

    return say


@pytest.fixture(scope="module")
def browser(microphone):
    with chromium(microphone()) as browser:
        yield browser


@pytest.fixture(scope="module")
def server():
    with serving_voice_chat("--api-key", KEY) as server:
        yield server


@pytest.fixture
def page(browser, server):
    with opened_page(browser, server.url, refusal=401) as page:
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        yield page


def parameter(page, stage, name):
    return page.get_by_role("group", name=stage, exact=True).get_by_label(name, exact=True)


def test_a_recorded_question_is_answered_aloud_and_remembered_as_text(page, microphone):
    microphone("What is the capital of France?")
    press(page, "Record")
    expect(page.get_by_role("button", name=re.compile(r"Stop · ([3-9]|\d\d) s"))).to_be_visible()
    sent_by(page, lambda: press(page, "Send"))
    expect_done(page)
    expect(questions(page)).to_have_text([FRANCE])
    expect(answers(page)).to_contain_text(["Paris"])
    played = pytest.approx(sum(clip["seconds"] for clip in page.evaluate("clips")), abs=0.01)
    player = page.locator(".answer audio")
    eventually(lambda: player.evaluate("player => player.duration") == played)

    parameter(page, "writer", "max_tokens").fill("3")
    question, answer = run(page, "Tell me about it.")["inputs"]["history"]
    assert FRANCE.search(question["content"]) and "Paris" in answer["content"]
    note = "Cut off at the token limit. Raise max_tokens of writer"
    expect(page.locator(".answer").last).to_contain_text(note)
    expect(output(page, "writer")).to_contain_text(note)


def test_hands_free_mode_goes_on_with_a_typed_chat(page, microphone):
    microphone("And what about Italy?")
    run(page, "What is the capital of France?")
    press(page, "Hands-free")
    expect(questions(page)).to_have_text([FRANCE, ITALY])
    expect(answers(page)).to_contain_text(["Paris", "Rome"])
    expect(page.locator(".answer audio")).to_have_count(2)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_speaking_over_an_answer_cuts_it_to_what_was_heard(page, microphone):
    # The question comes again and again, so one of them meets an answer, however late that starts.
    microphone(*["Please tell me a long story about a cat.", 5] * 7)
    parameter(page, "voice", "speed").fill("0.25")
    parameter(page, "writer", "max_tokens").fill("30")
    press(page, "Hands-free")
    cut = page.locator(".turn", has_text="You interrupted this answer").first
    expect(cut.locator("xpath=following-sibling::*[1]")).to_contain_text("story about a cat")
    assert len(cut.locator(".answer > .text").text_content().split()) < 15
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_pipeline_that_only_transcribes_gets_a_live_transcript(browser, microphone):
    microphone("What is the capital of France?", 1.5, "And what about Italy?")
    listener = {"type": "task", "task": "automatic-speech-recognition", "inline": False}
    listener |= {"model": "openai/whisper-tiny", "defaults": {"language": "en", "num_beams": 1}}
    with (
        embedded({"stages": {"listener": listener}}) as server,
        opened_page(browser, server.url) as page,
    ):
        press(page, "Hands-free")
        expect(questions(page)).to_have_text([FRANCE, ITALY])
        press(page, "End hands-free")
        sent_by(page, lambda: press(page, "Rerun"))
        expect(output(page, "listener")).to_contain_text(ITALY)
        expect(page.get_by_role("alert")).to_have_count(0)
