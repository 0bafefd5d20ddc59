"""The runs that the Playground keeps, compares, repeats and saves."""

import io
import json

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.api.server.playground_steps import paint
from tests.support import distance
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
from tests.support.server import embedded, png, serving
from tests.support.server import picture as decoded_picture

pytestmark = pytest.mark.system
PROMPT = {"prompt": "request.prompt"}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    gate = {"gate": str(tmp_path_factory.mktemp("playground") / "gate")}
    stages = {
        "writer": step("Writer", init_kwargs=gate, inputs=PROMPT),
        "painter": step("paint", inputs=PROMPT),
        "turn": step("turn", when="request.image", inputs={"image": "request.image"}),
    }
    with embedded({"stages": stages}) as server:
        yield server


@pytest.fixture
def page(browser, server):
    with opened_page(browser, server.url, refusal=400) as page:
        yield page


def paint_with(page, prompt, seed, side=""):
    page.get_by_placeholder("random").fill(str(seed))
    page.get_by_label("side").fill(str(side))
    return run(page, prompt)


def saved(page, name):
    with page.expect_download() as download:
        press(page, name)
    return download.value.suggested_filename, download.value.path().read_bytes()


def test_runs_and_the_draft_outlast_a_reload(page):
    paint_with(page, "dunes", 1, side=4)
    paint_with(page, "peaks", 2)
    page.get_by_label("prompt", exact=True).fill("half a thought")
    drop(page, "a.png", "image/png", png(Image.new("RGB", (2, 2), "red")))
    expect(page.get_by_label("Input for a.png")).to_be_visible()
    page.reload()
    expect(page.get_by_label("prompt", exact=True)).to_have_value("half a thought")
    expect(page.get_by_placeholder("random")).to_have_value("2")
    assert distance(picture(page, "painter"), paint("peaks")) == 0
    press(page, "Show run 1: dunes")
    expect(page.locator("#used small")).to_have_text(["seed 1", "painter.side 4"])
    assert distance(picture(page, "painter"), paint("dunes", 4)) == 0
    run(page, "the rest")
    assert picture(page, "turn").getpixel((0, 0)) == (255, 0, 0)


def test_a_reload_in_mid_run_keeps_what_had_arrived(page):
    start(page, "so far\nwait\n")
    expect(output(page, "writer")).to_contain_text("so far wait")
    page.reload()
    expect(page.locator("#status")).to_have_text("Interrupted")
    expect(output(page, "writer")).to_contain_text("so far wait")
    expect_states(page, writer="stopped")


def test_two_runs_are_compared_by_what_differs(page):
    paint_with(page, "dunes", 1)
    paint_with(page, "peaks", 3)
    paint_with(page, "dunes", 2, side=4)
    for number in (1, 3):
        page.get_by_label(f"Compare run {number}").check()
    table = page.get_by_role("table")
    expect(table.get_by_role("rowheader")).to_have_text(["seed", "painter.side", "output"])
    expect(table.locator(".difference td")).to_have_text(["1", "2", "default", "4"])
    first, second = table.get_by_role("row").last.get_by_role("cell").all()
    assert distance(picture(first, "painter"), paint("dunes")) == 0
    assert distance(picture(second, "painter"), paint("dunes", 4)) == 0
    press(page, "Close")
    expect(table).to_be_hidden()


def test_a_run_is_repeated_or_edited_with_the_seed_that_the_server_chose(page):
    first = paint_with(page, "dunes", "", side=4)
    seed = int(page.locator("#used small").first.inner_text().removeprefix("seed "))
    paint_with(page, "peaks", 2)
    press(page, "Show run 1: dunes")
    expect(page.locator("#number")).to_have_text("Run 1")
    assert sent_by(page, lambda: press(page, "Rerun")) == first | {"seed": seed}
    expect_done(page)
    assert distance(picture(page, "painter"), paint("dunes", 4)) == 0
    expect(page.get_by_label("prompt", exact=True)).to_have_value("peaks")
    press(page, "Edit")
    assert sent_by(page, lambda: press(page, "Run")) == first | {"seed": seed}


def test_files_and_runs_are_saved_under_the_prompt_or_a_given_name(page, server):
    paint_with(page, prompt := "Dunes at noon / été!", 7)
    name, data = saved(page, "Save the .png file from painter")
    assert name == "dunes-at-noon-été-seed7-painter.png"
    assert distance(Image.open(io.BytesIO(data)), paint(prompt)) == 0

    page.get_by_label("Name of the run").fill("The good one")
    expect(page.get_by_role("listitem")).to_contain_text("The good one")
    page.reload()
    name, data = saved(page, "Save run")
    assert name == "the-good-one-seed7.json"
    kept = json.loads(data)
    again = server.http.post("/v1/generate", json=kept["request"]).json()["outputs"]["painter"]
    for each in (again, *kept["stages"]["painter"]["items"]):
        assert distance(decoded_picture(each["value"]["$image"]), paint(prompt)) == 0


def test_a_refused_run_erases_nothing(page):
    paint_with(page, "dunes", 1)
    drop(page, "broken.png", "image/png", b"no picture")
    expect(page.get_by_label("Input for broken.png")).to_be_visible()
    press(page, "Run")
    expect(page.get_by_role("alert")).to_be_visible()
    expect_done(page)
    assert distance(picture(page, "painter"), paint("dunes")) == 0
    expect(page.get_by_role("listitem")).to_have_count(1)


def test_a_stages_refusal_is_put_beside_its_parameter_in_plain_words(page):
    page.get_by_label("side").fill("65")
    start(page, "dunes")
    problem = problem_of(page, page.get_by_label("side"))
    expect(problem).to_have_text("Expected a whole number of at most 64, got 65.")


def test_runs_are_deleted_only_once_that_is_confirmed(page):
    for prompt in ("a", "b", "c"):
        run(page, prompt)
    press(page, "Delete")  # Without a handler, Playwright dismisses the question.
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    page.reload()
    expect(page.get_by_role("listitem").locator("strong")).to_have_text(["b", "a"])
    press(page, "Delete all")
    expect(page.get_by_role("listitem")).to_have_count(0)


@pytest.mark.parametrize(("count", "size"), [(199, 1), (2, 300e6)])
def test_the_oldest_run_goes_with_a_notice_beyond_either_bound(page, count, size):
    copy = """async ([count, bytes]) => {
        const {getAll, put} = await import("./playground/store.js");
        const [run] = await getAll("runs");
        for (let age = 1; age <= count; age++) {
            const id = `copy ${age}`;
            await put("runs", id, {...run, id, bytes, name: id, time: run.time - age});
        }
    }"""
    run(page, "first")
    page.evaluate(copy, [count, size])
    page.reload()
    expect(page.get_by_role("listitem")).to_have_count(count + 1)
    press(page, "Run")
    expect(page.locator("#notices")).to_contain_text("200 runs and 500 MB, so the oldest run was")
    page.reload()
    expect(page.get_by_role("listitem")).to_have_count(count + 1)
    expect(page.get_by_role("listitem").last).to_contain_text(f"copy {count - 1}")


def test_a_browser_without_storage_says_so_and_still_runs(page):
    page.add_init_script("indexedDB.open = () => { throw new DOMException('', 'SecurityError') }")
    page.reload()
    expect(page.locator("#notices")).to_contain_text("The browser cannot keep your work")
    paint_with(page, "dunes", 1)
    assert distance(picture(page, "painter"), paint("dunes")) == 0


def test_a_lost_server_erases_nothing_and_its_next_config_is_noticed(browser, tmp_path):
    writer = step("Writer", init_kwargs={"gate": str(tmp_path / "gate")})
    with (
        serving({"stages": {"writer": writer}}) as first,
        opened_page(browser, first.url, refusal="ERR_|503") as page,
    ):
        start(page, "so far\nwait\n")
        expect(output(page, "writer")).to_contain_text("so far wait")
        first.process.kill()
        expect(page.locator("#status")).to_have_text("Interrupted")
        expect(page.locator("#connection")).to_contain_text("The server cannot be reached")
        press(page, "Run")
        expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")

        port = first.url.rpartition(":")[2]
        with serving({"stages": {"sketch": step("sketch")}}, "--port", port):
            expect(page.locator("#notices")).to_contain_text("The server now runs another config")
            expect(page.get_by_role("alert")).to_have_count(0)
            expect(node(page, "writer")).to_have_count(0)
            expect(output(page, "writer")).to_contain_text("so far wait")
            expect(page.get_by_label("prompt", exact=True)).to_have_value("so far\nwait\n")
            run(page, "a gate")
            expect_states(page, sketch="done")


def test_each_call_of_a_function_is_shown_with_its_output_and_timing(browser, tmp_path):
    stages = {
        "painter": step("paint"),
        "writer": step("Writer", init_kwargs={"gate": str(tmp_path)}, inputs=PROMPT),
        "retry": step("retry", inputs=PROMPT, calls=["painter", "writer"]),
    }
    with embedded({"stages": stages}) as server, opened_page(browser, server.url) as page:
        run(page, "dunes")
        expect(node(page, "painter")).to_have_accessible_name("Stage painter, called by retry")
        expect_states(page, painter="done", writer="done", retry="done")
        expect(page.get_by_alt_text("Picture from painter")).to_have_count(2)
        assert distance(picture(page, "retry"), paint("dunes", 6)) == 0
        expect(output(page, "writer").locator(".text")).to_have_text(["dunes", "side 4", "side 6"])
        expect(page.locator(".timing", has_text="painter")).to_contain_text("2 calls")
