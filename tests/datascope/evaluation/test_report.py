import sys
import types

import pytest
from PIL import Image
from playwright.sync_api import expect

from atmem_adapters.chromium import launch_chromium
from atmem_datascope.evaluation import evaluate, report, suite
from atmem_datascope.reference import open_policy
from atmem_sdk.agent import EndpointError, ObservationConfig, Reply, Screen

MARKUP = '</script><img src=x onerror="document.title=1"><b id="injected">'
DONE_REPLY = 'Action: {"action_type": "status", "goal_status": "complete"}'


@pytest.fixture(scope="module")
def browser(chromium):
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser, tmp_path):
    """Yield a function that opens the report. Fail on any console output or network request."""
    page, errors = browser.new_page(offline=True), []
    url = (tmp_path / "report.html").as_uri()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on(
        "request",
        lambda request: request.url.startswith((url, "data:")) or errors.append(request.url),
    )
    yield lambda: (page.goto(url), page)[1]
    page.close()
    assert not errors


def test_the_report_plots_the_scores_and_replays_each_step(tmp_path, open_report):
    tasks = suite(only=["SmsDavidTodoToTasks"])
    summary = evaluate(open_policy, tasks, tmp_path, name="reference", conditions=["delta", "none"])
    page = open_report()
    expect(page.locator("header")).to_contain_text("do not measure any model")
    expect(page.locator("svg")).to_have_count(9)
    expect(page.locator("svg .value").first).to_have_text("100.0")
    page.locator("#episodes button").first.click()
    step_count = summary.results[0].metrics.steps
    expect(page.locator("#position")).to_have_text(f"Step 1 of {step_count}")
    expect(page.locator("#screen")).to_contain_text("Today is")
    expect(page.locator("#memory")).to_contain_text("Empty.")
    expect(page.locator("#reply mark")).to_contain_text("sources")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#screen .title")).to_have_text("Messages")
    expect(page.locator("#screen .target")).to_contain_text("David")
    page.keyboard.press("End")
    expect(page.locator("#memory")).to_contain_text("Complete.")


class MarkupStub:
    """An environment and policy in one object, which puts HTML markup in every text."""

    goal, identity, sight = MARKUP, "markup", ObservationConfig(screenshot=True)

    def __init__(self, spec="", *, seed=0, **_):
        self.seed = seed

    def observe(self, *, screenshot=False):
        return Screen(f"{self.seed} {MARKUP}", (30, 20), Image.new("RGB", (30, 20), "red"))

    def act(self, action):
        raise AssertionError("act() must not be called: the only reply ends the episode.")

    def score(self):
        return self.seed / 2

    def close(self):
        pass

    def reply(self, prompt):
        if prompt.screen.startswith("0"):
            raise EndpointError(MARKUP)
        return Reply(f"Reason: {MARKUP}\n{DONE_REPLY}")


@pytest.fixture
def evaluate_markup_stub(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "custom", types.SimpleNamespace(MarkupStub=MarkupStub))
    tasks = [f"custom:MarkupStub:{MARKUP}"]
    return lambda *seeds: evaluate(
        lambda *_: MarkupStub(), tasks, tmp_path, name=MARKUP, seeds=seeds
    )


def test_markup_is_escaped_and_other_environments_show_screenshots(
    evaluate_markup_stub, open_report
):
    evaluate_markup_stub(0, 1, 2)
    page = open_report()
    expect(page.locator("#episodes button")).to_have_text(["!", "50", "✓"])
    expect(page.locator("body")).not_to_contain_text("S_scope", use_inner_text=True)
    page.locator("button.fail").click()
    for selector in ("h1", "header .notice", "#title", "#goal", "#screen", "#reply"):
        expect(page.locator(selector)).to_contain_text(MARKUP)
    expect(page.locator("#screen img")).to_have_js_property("naturalWidth", 30)
    expect(page.locator("#injected")).to_have_count(0)


def test_a_run_with_no_finished_episode_still_has_a_report(evaluate_markup_stub, open_report):
    assert evaluate_markup_stub(0).as_json()["sr"] is None
    page = open_report()
    page.locator("button.endpoint-failure").click()
    expect(page.locator("#verdict")).to_have_text(MARKUP)


def test_failed_episodes_have_priority_within_the_replay_size_limit(
    evaluate_markup_stub, open_report, tmp_path, monkeypatch
):
    evaluate_markup_stub(2, 1)
    max_bytes = max(path.stat().st_size for path in tmp_path.glob("replays/*"))
    monkeypatch.setattr(report, "MAX_REPLAY_BYTES", max_bytes)
    evaluate_markup_stub(2, 1)
    page = open_report()
    expect(page.locator("button.pass")).to_be_disabled()
    expect(page.locator("button.fail")).to_be_enabled()
    expect(page.locator("body")).to_contain_text("omits 1 replay.")
