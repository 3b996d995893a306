"""The playground in a headless Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from reciting import cut, reciting
from rushlight import Model, ToolCall
from rushlight.server import create_app
from rushlight.testing import fake_model
from servers import serving
from tool_calls import TOOLS

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
# The browser can reach nothing but the server.
OFFLINE = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def model(model_file):
    with Model.load(model_file, context_length=200_000) as model:
        yield model


@pytest.fixture(scope="module")
def caller():
    with fake_model([ToolCall("", "weather", '{"city": "<b>"}'), "Rain."]) as model:
        yield model


@pytest.fixture(scope="module")
def site(model, caller, tmp_path_factory):
    marks, path = ["<think>", "</think>"], tmp_path_factory.mktemp("thinker") / "a.gguf"
    thinker = reciting(path, cut("<think>one two</think>So.", marks), marks)
    models = {"tiny": model, "caller": caller, "thinker": thinker}
    with (
        serving(create_app(models, api_key="key")) as http,
        sync_playwright() as playwright,
    ):
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE), str(http.base_url)


@pytest.fixture
def page(site):
    browser, address = site
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda it: it.url.startswith(address) or faults.append(it.url))
        page.goto(address)
        log_in(page)
        yield page
    assert faults == []


def log_in(page):
    page.get_by_label("API key").fill("key")
    page.get_by_label("API key").blur()
    expect(page.locator("#model")).to_contain_text("tiny")


def constrain(page, kind, text):
    page.get_by_role("radio", name=kind).check()
    page.get_by_role("textbox", name=kind).fill(text)


def say(page, text):
    page.get_by_role("textbox", name="Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_a_constrained_reply_with_markup_stays_text(page):
    markup = "<script>window.ran=1</script><img src=x onerror=window.ran=1>"
    constrain(page, "GBNF", f'root ::= "{markup}"')
    expect(page.locator("#samples li")).to_have_text([markup])
    say(page, markup)
    expect(page.locator(".assistant p")).to_contain_text("tokens at")
    expect(page.locator("#log .text")).to_have_text([markup, markup])
    assert page.locator("body script, body img[src=x]").count() == 0
    assert page.evaluate("window.ran") is None


def test_a_preset_outlives_the_page_and_orders_properties(page):
    schema = '{"properties": {"a": {"const": true}, "b": {"const": null}}, "required": ["a", "b"],'
    constrain(page, "JSON Schema", schema + '"type": "object", "additionalProperties": false}')
    page.get_by_label("Property order").fill("b")
    page.get_by_label("Temperature").fill("0.25")
    page.get_by_label("Preset name").fill("<b>mine")
    page.get_by_role("button", name="Save").click()
    page.reload()
    log_in(page)
    expect(page.get_by_label("Temperature")).to_have_value("")
    page.get_by_label("Saved presets").select_option("<b>mine")
    expect(page.get_by_label("Temperature")).to_have_value("0.25")
    say(page, "Well?")
    expect(page.locator(".assistant p")).to_contain_text("tokens at")
    assert "".join(page.locator(".assistant .text").inner_text().split()) == '{"b":null,"a":true}'
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#preset option")).to_have_count(1)


def test_an_error_is_marked_where_it_is(page):
    for kind, text, marked, message in [
        ("GBNF", 'root ::= a\na ::= "🦀" missing', "missing", "no rule is named"),
        (
            "JSON Schema",
            '{"anyOf": [true,\n{"pattern": "("}\n]}',
            '"pattern": "("}',
            "#/anyOf/1/pattern",
        ),
    ]:
        constrain(page, kind, text)
        expect(page.locator("#verdict")).to_contain_text(message)
        expect(page.locator("mark")).to_have_text(marked)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("Lark", 'start: "yes"', 'start: "a" missing'),
        ("ABNF", 'start = %s"yes"', 'start = "a" missing'),
    ],
)
def test_lark_and_abnf_constrain_a_reply(page, kind, good, bad):
    constrain(page, kind, bad)
    expect(page.locator("mark")).to_have_text("missing")
    constrain(page, kind, good)
    expect(page.locator("#samples li")).to_have_text(["yes"])
    say(page, "Well?")
    expect(page.locator(".assistant .text")).to_have_text("yes")


def test_another_model_is_picked_and_its_call_is_shown_and_answered(page, caller):
    page.get_by_label("Model", exact=True).select_option("caller")
    page.get_by_label("Tools").fill(json.dumps(TOOLS))
    say(page, "Well?")
    expect(page.locator(".call")).to_have_text('weather {"city": "<b>"}')
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    say(page, "Wet.")
    expect(page.locator(".assistant .text").last).to_have_text("Rain.")
    _, turn, result = caller.requests[1].prompt
    assert (result["content"], result["tool_call_id"]) == ("Wet.", turn["tool_calls"][0]["id"])


def test_reasoning_is_folded_until_it_is_opened(page):
    page.get_by_label("Model", exact=True).select_option("thinker")
    page.get_by_label("Temperature").fill("0")
    say(page, "Well?")
    expect(page.locator(".assistant .text")).to_have_text("So.")
    expect(page.get_by_text("one two")).to_be_hidden()
    page.get_by_text("Thinking").click()
    expect(page.get_by_text("one two")).to_be_visible()


def test_stop_ends_the_work(page, model, eventually):
    constrain(page, "GBNF", 'root ::= "a "{99999}')
    page.get_by_label("Max tokens").fill("")
    say(page, "Well?")
    expect(page.locator(".assistant .text")).to_contain_text("a a")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant p")).to_have_text("Stopped.")
    eventually(lambda: model.stats().running + model.stats().paused == 0)
