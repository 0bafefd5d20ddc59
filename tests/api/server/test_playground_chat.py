"""The Playground's chat, microphone and sound, with stages that have no model."""

import base64
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from omnistage import Audio
from tests.support import eventually
from tests.support.browser import (
    answers,
    chromium,
    drop,
    expect_done,
    expect_states,
    opened_page,
    output,
    press,
    problem_of,
    questions,
    run,
    sent_by,
    start,
    step,
)
from tests.support.server import embedded, png, user

pytestmark = pytest.mark.system
TONE = Audio(0.5 * np.sin(np.arange(160_000) / 8), 16_000)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    (microphone := tmp_path_factory.mktemp("microphone") / "tone.wav").write_bytes(TONE.wav())
    with chromium(microphone) as browser:
        yield browser


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("playground") / "gate"


@pytest.fixture(scope="module")
def server(gate):
    """Neither the stage that hears nor the one that speaks is an output."""
    question = {"prompt": "request.prompt", "heard": {"from": "ear.value", "optional": True}}
    sentences = {"from": "talker.value", "stream": "sentence", "each": True}
    stages = {
        "ear": step("hear", when="request.audio", inputs={"audio": "request.audio"}),
        "talker": step("Talker", init_kwargs={"gate": str(gate)}, inputs=question),
        "mouth": step("hum", inputs={"text": sentences}, inline=False),
    }
    routes = {"chat": {"stage": "talker"}, "transcriptions": {"stage": "ear"}}
    with embedded({"stages": stages, "outputs": ["talker"], "serve": {"routes": routes}}) as server:
        yield server


@pytest.fixture
def page(browser, server, gate):
    gate.unlink(missing_ok=True)
    with opened_page(browser, server.url) as page:
        expect(page.get_by_label("prompt", exact=True)).to_be_focused()
        yield page


def turn(question, answer):
    return [*user(question), {"role": "assistant", "content": answer}]


def history_of(body):
    return body["params"].get("talker", {}).get("history")


def test_a_chat_has_a_history_that_outlasts_a_reload_and_a_new_chat(page):
    page.keyboard.type("one")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two")
    assert history_of(sent_by(page, lambda: page.keyboard.press("Enter"))) is None
    expect_done(page)
    expect(page.get_by_label("prompt", exact=True)).to_have_value("")
    page.reload()
    assert history_of(run(page, "three")) == turn("one\ntwo", "After 0: one\ntwo")
    expect(questions(page)).to_have_text(["one two", "three"])
    expect(answers(page)).to_have_text(["After 0: one two", "After 2: three"])

    press(page, "New chat")
    assert history_of(run(page, "four")) is None
    page.reload()
    expect(answers(page)).to_have_text(["After 0: four"])
    press(page, "Show run 2: three")
    press(page, "Open chat")
    run(page, "five")
    expect(answers(page).last).to_have_text("After 4: five")


def test_a_rerun_of_a_turn_has_its_history_and_leaves_the_chat_alone(page):
    run(page, "one")
    run(page, "two")
    sent_by(page, lambda: press(page, "Rerun"))
    expect(output(page, "talker")).to_contain_text("After 2: two")
    expect(questions(page)).to_have_text(["one", "two"])


def test_a_message_typed_during_an_answer_is_kept_and_a_cancelled_answer_counts(page):
    start(page, "wait\n")
    expect(answers(page)).to_have_text(["After 0: wait"])
    page.keyboard.type("next")
    page.keyboard.press("Enter")
    expect_states(page, talker="running")
    press(page, "Cancel")
    expect(page.locator("#status")).to_have_text("Cancelled")
    body = sent_by(page, lambda: press(page, "Send"))
    assert body["inputs"] == {"prompt": "next"}
    assert history_of(body) == turn("wait\n", "After 0: wait\n")


def test_a_recording_joins_the_typed_question_and_goes_into_the_history_as_text(page):
    press(page, "Record")
    expect(page.get_by_role("button", name="Stop · 1 s")).to_be_visible()
    page.locator("#record").click()
    expect(page.get_by_label("Input for recording.webm")).to_have_value("audio")
    run(page, "What is")
    expect(questions(page)).to_have_text(["What is a loud clip"])
    expect(page.get_by_role("log").get_by_label("recording.webm")).to_be_visible()
    body = run(page, "And then?")
    assert body["inputs"] == {"prompt": "And then?"}
    assert history_of(body) == turn("What is\na loud clip", "After 0: What is a loud clip")


def test_send_ends_a_recording_and_sends_it(page):
    press(page, "Record")
    expect(page.get_by_role("button", name="Stop · 1 s")).to_be_visible()
    press(page, "Send")
    expect(answers(page)).to_have_text(["After 0: a loud clip"])
    expect(page.get_by_role("button", name="Record", exact=True)).to_be_visible()


@pytest.mark.parametrize("control", ["Record", "Hands-free"])
def test_a_forbidden_microphone_is_explained(page, control):
    refuse = "async () => { throw new DOMException('', 'NotAllowedError') }"
    page.evaluate(f"() => {{ navigator.mediaDevices.getUserMedia = {refuse} }}")
    press(page, control)
    button = page.get_by_role("button", name=control, exact=True)
    expect(problem_of(page, button)).to_contain_text("does not allow this page to use the mic")
    expect(button).to_have_attribute("aria-pressed", "false")


def test_sound_plays_before_the_text_ends_without_gaps_and_stays_as_one_player(page, gate):
    page.get_by_label("seconds").fill("100")
    start(page, "This is the first sentence. And now\nwait\nfor the second. Here is the third.")
    eventually(lambda: page.evaluate("clips.length"))
    expect_states(page, talker="running")
    gate.touch()
    expect_done(page)
    clips = page.evaluate("clips")
    assert len(clips) >= 3 and not any(clip["stopped"] for clip in clips)
    starts = [clip["start"] - clips[0]["start"] for clip in clips]
    assert starts == pytest.approx(range(0, 100 * len(clips), 100), abs=1e-6)
    press(page, "Stop sound")
    assert page.evaluate("clips.every(clip => clip.stopped)")
    page.reload()
    player = page.get_by_role("log").get_by_label("Sound from mouth")
    expect(player).to_have_js_property("duration", 100 * len(clips))
    assert page.evaluate("clips") == []


def test_a_generators_chunks_are_played_once_and_joined(browser):
    with (
        embedded({"stages": {"ring": step("ring")}}) as server,
        opened_page(browser, server.url) as page,
    ):
        run(page, "a b c d")
        expect(page.get_by_label("Sound from ring")).to_have_js_property("duration", 2)
        assert [clip["seconds"] for clip in page.evaluate("clips")] == [0.5] * 4
        expect(page.get_by_role("button", name="Record")).to_be_hidden()
        expect(page.get_by_role("button", name="Hands-free")).to_be_hidden()


def test_a_question_that_gets_no_answer_returns_to_the_form(browser):
    inputs = {"prompt": "request.prompt", "history": "request.history"}
    stages = {
        "half": step("halve", inputs={"audio": "request.audio"}, when="request.audio"),
        "talker": step("refuse", inputs=inputs),
    }
    config = {"stages": stages, "serve": {"routes": {"chat": {"stage": "talker"}}}}
    with embedded(config) as server, opened_page(browser, server.url) as page:
        run(page, "one")
        drop(page, "a.wav", "audio/wav", Audio(np.zeros(80), 8000).wav())
        expect(page.get_by_label("Input for a.wav")).to_be_visible()
        assert start(page, "two")["inputs"]["history"] == turn("one", "Only once.")
        prompt = page.get_by_label("prompt", exact=True)
        expect(problem_of(page, prompt)).to_have_text("This stage answers only once.")
        expect(prompt).to_have_value("two")
        expect(page.get_by_label("Input for a.wav")).to_be_visible()
        expect(questions(page)).to_have_text(["one"])


def test_a_picture_stays_in_the_history_of_a_model_that_sees(browser):
    config = {"stages": {"eye": step("look")}, "serve": {"routes": {"chat": {"stage": "eye"}}}}
    with embedded(config) as server, opened_page(browser, server.url) as page:
        drop(page, "a.png", "image/png", png(Image.new("RGB", (5, 2))))
        expect(page.get_by_label("Input for a.png")).to_be_visible()
        run(page, "What is this?")
        page.reload()
        assert run(page, "And its width?")["inputs"] == {"prompt": "And its width?"}
        expect(answers(page)).to_have_text(["Widths: [5]"] * 2)
        expect(page.get_by_role("log").get_by_alt_text("a.png")).to_be_visible()


class ScriptedRealtime:
    """Takes the place of /v1/realtime, so that a test chooses each event and its moment."""

    def __init__(self, page):
        self.page, self.received, self.socket = page, [], None
        page.route_web_socket("**/v1/realtime*", self._accept)
        page.reload()

    def _accept(self, socket):
        self.socket = socket
        socket.on_message(lambda text: self.received.append(json.loads(text)))

    def sent(self, kind, count=1):
        """Wait until the page has sent `count` events of a kind, and return all of those."""

        def found():
            self.page.evaluate("0")  # Playwright delivers messages only during a call.
            return [event for event in self.received if event["type"] == kind]

        eventually(lambda: len(found()) >= count)
        return found()

    def tell(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def hear(self, item_id, transcript):
        self.tell("input_audio_buffer.speech_started", item_id=item_id, audio_start_ms=0)
        self.tell("input_audio_buffer.speech_stopped", item_id=item_id, audio_end_ms=320)
        kind = "conversation.item.input_audio_transcription.completed"
        self.tell(kind, item_id=item_id, transcript=transcript)

    def answer(self, name, text, seconds, status="completed"):
        ids, silence = {"response_id": name, "item_id": name}, bytes(48_000 * seconds)
        self.tell("response.created", response={"id": name})
        self.tell("response.output_audio_transcript.delta", delta=text, **ids)
        self.tell("response.output_audio.delta", delta=base64.b64encode(silence).decode(), **ids)
        self.tell("response.done", response={"id": name, "status": status})


def test_hands_free_mode_sends_the_history_the_parameters_and_the_microphone(page):
    realtime = ScriptedRealtime(page)
    run(page, "one")
    page.get_by_label("seconds").fill("2")
    press(page, "Hands-free")
    pieces = realtime.sent("input_audio_buffer.append", 40)
    sound = np.frombuffer(b"".join(base64.b64decode(each["audio"]) for each in pieces), np.int16)
    peak = np.fft.rfftfreq(len(sound), 1 / 24_000)[abs(np.fft.rfft(sound)).argmax()]
    assert peak == pytest.approx(16_000 / (16 * np.pi), abs=5)
    items = [event["item"] for event in realtime.sent("conversation.item.create")]
    assert [(item["role"], item["content"]) for item in items] == [
        ("user", [{"type": "input_text", "text": "one"}]),
        ("assistant", [{"type": "output_text", "text": "After 0: one"}]),
    ]
    page.get_by_label("seconds").fill("3")
    page.get_by_label("seconds").blur()
    updates = [event["session"]["params"] for event in realtime.sent("session.update", 2)]
    assert updates == [{"mouth": {"seconds": 2}}, {"mouth": {"seconds": 3}}]

    realtime.tell("error", error={"message": "stage 'mouth': seconds: expected `int` <= 2"})
    expect(problem_of(page, page.get_by_label("seconds"))).to_contain_text("at most 2")
    realtime.socket.close()
    button = page.get_by_role("button", name="Hands-free", exact=True)
    expect(problem_of(page, button)).to_contain_text("has ended, because its connection closed")


def test_speaking_over_an_answer_keeps_only_what_was_heard_and_a_cough_shows_nothing(page):
    realtime = ScriptedRealtime(page)
    press(page, "Hands-free")
    realtime.sent("input_audio_buffer.append", 10)
    realtime.hear("cough", "")
    realtime.hear("first", "Count.")
    realtime.answer("long", "One, two, three.", seconds=100)
    expect(answers(page)).to_have_text(["One, two, three."])
    realtime.sent("input_audio_buffer.append", len(realtime.received) + 20)

    realtime.hear("second", "Stop.")
    [truncation] = realtime.sent("conversation.item.truncate")
    assert truncation["item_id"] == "long" and 0 < truncation["audio_end_ms"] < 100_000
    assert page.evaluate("clips.map(clip => clip.stopped)") == [True]
    assert realtime.sent("conversation.item.retrieve")[0]["item_id"] == "long"
    kept = {"id": "long", "content": [{"type": "output_audio", "transcript": "One,"}]}
    realtime.tell("conversation.item.retrieved", item=kept)
    realtime.answer("short", "I will", seconds=1, status="incomplete")
    expect(questions(page)).to_have_text(["Count.", "Stop."])
    expect(answers(page)).to_have_text(["One,", "I will"])
    expect(page.locator(".answer").last).to_contain_text("Cut off at the token limit")
    player = page.get_by_role("log").get_by_label("Sound from mouth").first
    heard = pytest.approx(truncation["audio_end_ms"] / 1000, abs=0.002)
    eventually(lambda: player.evaluate("player => player.duration") == heard)

    body = run(page, "Go on.")
    assert history_of(body) == [*turn("Count.", "One,"), *turn("Stop.", "I will")]
    expect(page.get_by_role("button", name="Hands-free")).to_have_attribute("aria-pressed", "false")
