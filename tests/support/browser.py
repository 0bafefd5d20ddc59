"""Opens the Playground in Chromium, and finds its parts."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support import ROOT
from tests.support.server import picture as decoded_picture

expect.set_options(timeout=60_000)

STEPS = ROOT / "tests/api/server/playground_steps.py"
PLAYGROUND = ROOT / "api/server/playground"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
FAKE_MICROPHONE = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
FILE_EVENT = """([type, name, mime, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, {type: mime}));
    const options = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
    document.body.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
}"""
# Lists in `clips` each piece of sound that the page schedules, and whether it was stopped.
NOTE_CLIPS = """
    window.clips = [];
    const {start, stop} = AudioBufferSourceNode.prototype;
    AudioBufferSourceNode.prototype.start = function (when) {
        clips.push(this.note = {start: when, seconds: this.buffer.duration, stopped: false});
        start.call(this, when);
    };
    AudioBufferSourceNode.prototype.stop = function () {
        this.note.stopped = true;
        stop.call(this);
    };
"""
PIXELS = """async image => {
    await image.decode();
    const size = {width: image.naturalWidth, height: image.naturalHeight};
    const canvas = Object.assign(document.createElement("canvas"), size);
    canvas.getContext("2d").drawImage(image, 0, 0);
    return canvas.toDataURL();
}"""


def step(name, **options):
    return {"type": "function", "call": f"{STEPS}:{name}", "inline": True, **options}


@contextmanager
def chromium(microphone=None):
    """Launch Chromium. Its microphone plays the WAV file `microphone` once each time it opens."""
    path, flags = shutil.which("chromium"), [*QUIET]
    assert path, "these tests need `chromium` on PATH"
    if microphone:
        flags += [*FAKE_MICROPHONE, f"--use-file-for-fake-audio-capture={microphone}%noloop"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@contextmanager
def opened_page(browser, url, refusal=None):
    """Open the page. It must fetch only its files and API, and log no error but `refusal`.

    That is a status, or a pattern for the browser's message about a failed call.
    """
    errors, asked = [], set()
    with browser.new_context() as context:
        page = context.new_page()
        page.add_init_script(NOTE_CLIPS)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("request", lambda request: asked.add(request.url.partition("?")[0]))
        page.goto(f"{url}/")
        yield page
    allowed = rf"Failed to load resource: .*({refusal})"
    assert [error for error in errors if not re.match(allowed, error)] == []
    api = ("v1/models", "v1/pipeline", "v1/pipeline/load", "v1/generate")
    known = {f"{url}/{path}" for path in ("", *api)}
    known |= {f"{url}/playground/{file.name}" for file in PLAYGROUND.iterdir()}
    assert {each for each in asked if not each.startswith(("data:", "blob:"))} <= known


def sent_by(page, action):
    """Do something that starts a run. Return the body that was sent, once the run is listed."""
    count = page.get_by_role("listitem").count()
    with page.expect_request("**/v1/generate") as sent:
        action()
    expect(page.get_by_role("listitem")).to_have_count(count + 1)
    return sent.value.post_data_json


def start(page, prompt):
    """Run the prompt, and return the body that was sent."""
    page.locator("#prompt").fill(prompt)
    page.evaluate("new Promise(requestAnimationFrame)")  # The earlier runs are then listed.
    return sent_by(page, lambda: page.keyboard.press("Control+Enter"))


def run(page, prompt):
    body = start(page, prompt)
    expect_done(page)
    return body


def expect_done(page):
    expect(page.locator("#status")).to_contain_text("Done")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def drop(page, name, mime, data, event="drop"):
    expect(page.get_by_role("main")).to_be_visible()
    page.evaluate(FILE_EVENT, [event, name, mime, [*data]])


def node(page, stage):
    return page.get_by_role("group", name=f"Stage {stage}")


def expect_states(page, **states):
    for stage, state in states.items():
        expect(node(page, stage)).to_have_attribute("data-state", state)


def output(page, stage):
    return page.locator("#outputs").get_by_role("group", name=f"Output of {stage}")


def picture(within, stage):
    image = within.get_by_alt_text(f"Picture from {stage}", exact=True)
    return decoded_picture(image.evaluate(PIXELS)).convert("RGB")


def problem_of(page, control):
    """Return the error that a control is described by."""
    expect(control).to_have_attribute("aria-describedby", re.compile("."))
    return page.locator(f"#{control.get_attribute('aria-describedby')}")


def questions(page):
    return page.get_by_role("log").locator(".question .text")


def answers(page):
    return page.get_by_role("log").locator(".answer > .text")
