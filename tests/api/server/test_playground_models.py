"""The Playground of several pipelines, mounted under a prefix."""

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from omnistage import create_app
from tests.support import server as steps
from tests.support.browser import (
    chromium,
    expect_done,
    node,
    opened_page,
    output,
    picture,
    press,
    run,
    sent_by,
    step,
)

pytestmark = pytest.mark.system
MARKUP = "<b>a & b</b>"


@pytest.fixture(scope="module")
def url():
    painter = {"stages": {"painter": step("paint")}, "serve": {"model": "pictures"}}
    stages = {"talk": steps.step("talk", inline=True)}
    talker = {"stages": stages, "serve": {"model": MARKUP, "routes": {"chat": {"stage": "talk"}}}}
    app = create_app(painter, talker)
    api = FastAPI(lifespan=app.lifespan)
    api.mount("/ai/omni", app)
    with steps.listening(api) as (url, _):
        yield f"{url}/ai/omni"


def test_the_chooser_switches_pipelines_and_a_rerun_goes_to_its_own(url):
    with chromium() as browser, opened_page(browser, url) as page:
        chooser = page.get_by_label("Pipeline to run")
        expect(chooser.get_by_role("option")).to_have_text(["pictures", MARKUP])
        assert run(page, "dunes")["model"] == "pictures"
        painted = picture(output(page, "painter"), "painter")

        chooser.select_option(MARKUP)
        expect(node(page, "talk")).to_be_visible()
        assert run(page, "hello there")["model"] == MARKUP
        expect(page.get_by_role("log")).to_contain_text("hello there")
        expect(page.locator("#notices")).to_be_empty()
        page.reload()
        expect(node(page, "talk")).to_be_visible()
        expect(chooser).to_have_value(MARKUP)

        page.get_by_role("listitem").filter(has_text="dunes").get_by_role("button").first.click()
        assert sent_by(page, lambda: press(page, "Rerun"))["model"] == "pictures"
        expect_done(page)
        expect(chooser).to_have_value("pictures")
        assert picture(output(page, "painter"), "painter") == painted


def test_the_pages_socket_reaches_the_chosen_pipeline(url):
    first_event = """async () => {
        const {openSocket} = await import("./playground/api.js");
        const {withModel} = await import("./playground/models.js");
        const socket = openSocket(withModel("v1/realtime"));
        return JSON.parse((await new Promise((go) => socket.onmessage = go)).data);
    }"""
    with chromium() as browser, opened_page(browser, url) as page:
        page.get_by_label("Pipeline to run").select_option(MARKUP)
        assert page.evaluate(first_event)["session"]["model"] == MARKUP
