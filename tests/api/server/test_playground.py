"""The Playground's form, graph and outputs in Chromium, against real servers."""

import io
import json
import re
import urllib.request

import numpy as np
import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect

from omnistage.transport.values.media import wav
from tests.support import distance, eventually
from tests.support.audio import encoded
from tests.support.browser import (
    chromium,
    drop,
    expect_done,
    expect_states,
    node,
    opened_page,
    output,
    picture,
    press,
    problem_of,
    run,
    sent_by,
    start,
    step,
)
from tests.support.server import embedded
from tests.support.server import picture as dereference

pytestmark = pytest.mark.system


def branching(gate):
    pictures = {"image": "request.image", "mask_image": "request.mask_image"}
    writer = {"init_kwargs": {"gate": str(gate)}, "inputs": {"prompt": "request.prompt"}}
    stages = {
        "writer": step("Writer", max_batch_size=2, **writer),
        "turn": step("turn", when="request.image", inputs=pictures),
        "halve": step("halve", when="request.audio", inputs={"audio": "request.audio"}),
        "report": step("report", inputs={"lines": "writer.value"}),
    }
    return {"stages": stages, "outputs": ["turn", "halve", "report"]}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("playground") / "gate"


@pytest.fixture(scope="module")
def server(gate):
    with embedded(branching(gate)) as server:
        yield server


@pytest.fixture
def page(browser, server, gate):
    gate.unlink(missing_ok=True)
    with opened_page(browser, server.url, refusal=400) as page:
        expect(page.get_by_label("prompt", exact=True)).to_be_focused()
        yield page


def ask(server, path, body=None):
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(server.url + path, data, headers)) as answer:
        return json.load(answer)


def noise(seed):
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8))
    image.save(file := io.BytesIO(), "PNG")
    return image, file.getvalue()


def test_the_quick_start_shows_text_previews_picture_and_timing(browser):
    prompt = "camels under the stars"
    with embedded("quickstart") as server, opened_page(browser, server.url) as page:
        page.get_by_placeholder("random").fill("7")
        body = run(page, prompt)
        assert body["params"] == {"painter": {"preview_every": 1}}
        plain = ask(server, "/v1/generate", {"inputs": prompt, "seed": 7})["outputs"]
        expect(output(page, "writer").locator(".text")).to_have_text(plain["writer"]["text"])
        expect(output(page, "caption").locator(".text")).to_have_text(plain["caption"]["value"])
        wanted = dereference(plain["painter"]["images"][0]["$image"])
        assert distance(picture(page, "painter"), wanted) <= 1
        assert page.get_by_alt_text("Picture from painter").bounding_box()["width"] == 256
        expect(page.get_by_alt_text("Preview after step")).to_have_count(2)
        expect(page.locator("#used")).to_have_text("seed 7")
        expect_states(page, writer="done", caption="done", painter="done")

        writer, _, painter = (bar.bounding_box() for bar in page.locator(".bar").all())
        assert writer["x"] < writer["x"] + writer["width"] - 1 <= painter["x"]
        expect(page.locator(".timing").first).to_contain_text("first")
        expect(page.locator(".timing").last).to_contain_text("queue")

        sent_by(page, lambda: press(page, "Rerun"))
        expect_done(page)
        assert distance(picture(page, "painter"), wanted) <= 1

        steps = page.get_by_label("num_inference_steps")
        expect(steps).to_have_attribute("placeholder", "3")
        steps.fill("5")
        page.get_by_label("n", exact=True).fill("2")
        run(page, prompt)
        expect(page.get_by_alt_text("Preview after step")).to_have_count(4)
        expect(page.get_by_alt_text("Picture from painter")).to_have_count(2)
        expect(page.get_by_role("button", name="New chat")).to_be_hidden()


def test_the_graph_and_the_text_move_while_the_request_runs(page, gate):
    start(page, "one\nwait\ntwo")
    expect(output(page, "writer")).to_contain_text("one wait")
    expect_states(page, writer="running", turn="skipped", report="waiting")
    expect(output(page, "writer")).not_to_contain_text("two")
    gate.touch()
    expect_states(page, writer="done", report="done")
    expect(output(page, "writer")).to_contain_text("one wait two")
    expect(output(page, "report")).to_contain_text('"count": 3')


def test_cancel_stops_the_work_and_the_page_runs_again(page, server):
    start(page, "wait\n")
    expect(node(page, "writer")).to_contain_text("run 1")
    page.get_by_role("button", name="Cancel").click()
    eventually(lambda: ask(server, "/v1/pipeline/load")["requests"] == 0)
    expect(node(page, "writer")).to_contain_text("run 0")
    expect(page.locator("#status")).to_have_text("Cancelled")
    expect_states(page, writer="stopped", report="idle")
    run(page, "again")
    expect(output(page, "writer").locator(".text")).to_have_text("again")


def test_the_gauges_count_other_clients_requests(page, server):
    body = json.dumps({"inputs": "wait\n", "stream": True}).encode()
    request = urllib.request.Request(
        f"{server.url}/v1/generate", body, {"Content-Type": "application/json"}
    )
    others = [urllib.request.urlopen(request) for _ in range(5)]
    expect(node(page, "writer").locator(".gauges small").nth(0)).to_have_text("queue 3")
    expect(node(page, "writer").locator(".gauges small").nth(1)).to_have_text("run 2")
    expect(page.locator("#load")).to_contain_text("5 in the pipeline")
    for other in others:
        other.close()
    expect(page.locator("#load")).to_contain_text("0 in the pipeline")


def test_only_changed_parameters_are_sent(page):
    page.get_by_label("times").fill("1")
    assert run(page, "ab") == {"inputs": {"prompt": "ab"}, "params": {}, "stream": True}
    page.get_by_label("times").fill("3")
    page.get_by_label("loud").select_option("true")
    page.get_by_label("unit").select_option("letters")
    changed = {"writer": {"times": 3, "loud": True}, "report": {"unit": "letters"}}
    assert run(page, "ab")["params"] == changed
    expect(output(page, "writer").locator(".text")).to_have_text("ABABAB")
    expect(output(page, "report")).to_contain_text('"count": 6')


def test_files_go_to_fitting_inputs_and_can_be_moved_and_removed(page):
    (first, first_png), (second, second_png) = noise(1), noise(2)
    sound = wav(np.zeros(16_000, np.float32), 8000)
    drop(page, "a.png", "image/png", first_png)
    expect(page.get_by_label("Input for a.png")).to_have_value("image")
    drop(page, "b.png", "image/png", second_png, "paste")
    expect(page.get_by_label("Input for b.png")).to_have_value("mask_image")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach a file").click()
    chooser.value.set_files({"name": "c.wav", "mimeType": "audio/wav", "buffer": sound})
    expect(page.get_by_label("Input for c.wav").locator("option")).to_have_text(["audio"])
    run(page, "")
    assert distance(picture(page, "turn"), ImageOps.mirror(second)) == 0
    expect(page.get_by_label("Sound from halve")).to_have_js_property("duration", 1)

    page.get_by_label("Input for a.png").select_option("mask_image")
    expect(page.get_by_label("Input for b.png")).to_have_value("image")
    page.get_by_label("Remove c.wav").click()
    run(page, "")
    assert distance(picture(page, "turn"), ImageOps.mirror(first)) == 0
    expect_states(page, halve="skipped")

    drop(page, "d.pdf", "application/pdf", b"1")
    expect(page.get_by_role("alert")).to_have_text("No input of this pipeline takes d.pdf.")
    page.get_by_label("Remove a.png").click()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_second_file_replaces_the_first_and_webm_is_a_sound(page):
    drop(page, "first.wav", "audio/wav", wav(np.zeros(16_000, np.float32), 8000))
    expect(page.get_by_label("Input for first.wav")).to_have_value("audio")
    voice = encoded(np.zeros((1, 6 * 48_000)), 48_000, "webm", "libopus", live=True)
    drop(page, "second.webm", "video/webm", voice)
    expect(page.get_by_text("second.webm replaced first.wav.")).to_be_visible()
    expect(page.get_by_label("Input for first.wav")).to_have_count(0)
    run(page, "")
    player = page.get_by_label("Sound from halve")
    eventually(lambda: player.evaluate("player => player.duration") == pytest.approx(3, abs=0.05))


def test_an_error_appears_in_view_beside_its_field_until_that_changes(page):
    page.set_viewport_size({"width": 390, "height": 600})
    times = page.get_by_label("times")
    times.fill("1.5")
    times.press("Enter")
    expect(problem_of(page, times)).to_have_text("Enter a whole number.")
    times.fill("2")
    expect(page.get_by_role("alert")).to_have_count(0)

    drop(page, "broken.png", "image/png", b"no picture")
    expect(page.get_by_label("Input for broken.png")).to_be_visible()
    times.press("Enter")
    problem = problem_of(page, page.get_by_label("Input for broken.png"))
    expect(problem).to_contain_text("It is not a picture")
    expect(problem).to_be_in_viewport()
    page.get_by_label("Remove broken.png").click()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_enter_twice_does_not_cancel_the_run(page, gate):
    page.get_by_label("prompt", exact=True).fill("wait\nend")
    page.get_by_role("button", name="Run", exact=True).press("Enter")
    expect_states(page, writer="running")
    page.keyboard.press("Enter")
    page.keyboard.press("Control+Enter")
    gate.touch()
    expect(page.locator("#status")).to_contain_text("Done in")
    expect(page.get_by_role("listitem")).to_have_count(1)


def test_progress_over_several_items_only_moves_forward(browser):
    each = {"line": {"from": "lines.value", "each": True}}
    stages = {"lines": step("lines_of"), "count": step("count", inputs=each, max_batch_size=1)}
    watch = """node => {
        const fill = node.querySelector(".fill");
        window.seen = [];
        const note = () => seen.push([parseFloat(fill.style.width), node.innerText]);
        new MutationObserver(note).observe(fill, {attributes: true});
    }"""
    with embedded({"stages": stages}) as server, opened_page(browser, server.url) as page:
        node(page, "count").evaluate(watch)
        run(page, "line\n" * 8)
        widths, labels = zip(*page.evaluate("seen"), strict=True)
    assert list(widths) == sorted(widths) and widths[-1] == 100
    places = [found for label in labels for found in re.findall(r"item (\d)", label)]
    assert places == sorted(places) and len(set(places)) > 1


def test_text_that_a_file_would_replace_is_not_dropped(browser):
    stages = {
        "listener": step("hear", when="request.audio", inputs={"audio": "request.audio"}),
        "lines": step("lines_of", inputs={"prompt": ["listener.value", "request.prompt"]}),
    }
    with embedded({"stages": stages}) as server, opened_page(browser, server.url) as page:
        drop(page, "old.wav", "audio/wav", wav(np.zeros(800, np.float32), 8000))
        expect(page.get_by_label("Input for old.wav")).to_be_visible()
        run(page, "")
        expect(output(page, "lines")).to_contain_text("a silent clip")
        prompt = page.get_by_label("prompt", exact=True)
        prompt.fill("typed")
        prompt.press("Control+Enter")
        expect(problem_of(page, prompt)).to_contain_text("would read old.wav instead of this text")
        page.get_by_label("Remove old.wav").click()
        expect(page.get_by_role("alert")).to_have_count(0)
        run(page, "typed")
        expect(output(page, "lines")).to_contain_text("typed")


def test_markup_and_links_in_outputs_and_errors_stay_text(page):
    markup = "<img src=x><b>bold</b> &amp;"
    run(page, markup)
    expect(output(page, "writer").locator(".text")).to_have_text(markup)
    shown = json.loads(output(page, "report").locator("pre").inner_text())
    assert shown == {"count": 1, "start": markup, "link": {"$image": "elsewhere.png"}}
    expect(page.locator("main img, main b")).to_have_count(0)

    start(page, "fail")
    expect(page.get_by_role("alert")).to_contain_text("<b>no</b> such luck")
    expect_states(page, writer="failed", report="idle")
    expect(page.locator(".timing").first.locator("small")).to_have_text(re.compile(r"^[\d.]+ m?s$"))


def test_thousands_of_tokens_all_arrive_in_few_nodes(page):
    page.get_by_label("times").fill("2500")
    run(page, "né 🌅\nend\n")
    text = output(page, "writer").locator(".text")
    assert text.text_content() == "né 🌅\nend\n" * 2500
    assert text.evaluate("text => [...text.children].flatMap(b => [...b.childNodes]).length") < 20


def test_a_phone_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 360, "height": 700})
    for prompt in ("w" * 300, "v" * 300, "u"):
        run(page, prompt)
        page.get_by_label("Compare run").first.check()
    expect(page.get_by_role("columnheader")).to_have_count(3)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.fixture(scope="module")
def locked():
    with embedded({"stages": {"sketch": step("sketch")}}, ["sesame"]) as server:
        yield server


def log_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_the_key_is_asked_for_until_it_is_right_and_then_kept(browser, locked):
    with opened_page(browser, locked.url, refusal=401) as page:
        log_in(page, "barley")
        expect(page.get_by_text("That API key was refused")).to_be_visible()
        log_in(page, "sesame")
        run(page, "a gate")
        page.reload()
        run(page, "a gate")
        expect(page.get_by_label("API key")).to_be_hidden()


def test_previews_are_spaced_out(browser, locked):
    with opened_page(browser, locked.url, refusal=401) as page:
        log_in(page, "sesame")
        run(page, "a gate")
        expect(page.locator("figure")).to_have_text([f"step {n}" for n in range(5, 40, 5)])


def test_the_page_waits_for_the_stages_then_shows_a_video_and_a_warning(browser, tmp_path):
    gate = {"gate": str(tmp_path / "gate")}
    stages = {
        "film": step("Film", init_kwargs=gate),
        "writer": step("Writer", init_kwargs=gate, optional=True),
    }
    with (
        embedded({"stages": stages}, ready=False) as server,
        opened_page(browser, server.url, refusal=503) as page,
    ):
        expect(page.locator("#connection")).to_contain_text("loading")
        (tmp_path / "gate").touch()
        run(page, "fail")
        expect(page.locator("#connection")).to_be_hidden()
        expect(page.get_by_label("Video from film")).to_have_js_property("videoWidth", 32)
        expect(page.locator("#warnings .warning")).to_contain_text("such luck")
        expect_states(page, film="done", writer="failed")

        run(page, "one\ntwo")
        expect(output(page, "writer").locator(".item")).to_have_text("one two")
        expect(page.locator("#warnings .warning")).to_have_count(0)


def test_the_page_works_under_a_proxys_prefix(browser, server):
    def proxy(route):
        inside, path = route.request.url.partition("/prefix/")[1:]
        assert inside
        route.fulfill(response=route.fetch(url=f"{server.url}/{path}"))

    with browser.new_context() as context:
        context.route("**/*", proxy)
        page = context.new_page()
        page.goto(f"{server.url}/prefix/")
        run(page, "hello")
        expect(output(page, "writer")).to_contain_text("hello")
        context.unroute_all(behavior="ignoreErrors")
