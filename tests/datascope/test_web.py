import json
import signal
import subprocess
import sys

import httpx
import pytest
from playwright.sync_api import expect

from atmem_adapters.chromium import launch_chromium
from atmem_datascope.environment import open_environment
from atmem_datascope.phone.web import serve
from atmem_sdk import AtmemError
from atmem_sdk.agent import Action

MARKUP = '<img src=x onerror="document.title=1"><b id="injected">'


@pytest.fixture(scope="module")
def browser(chromium):
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


@pytest.fixture
def served_phone():
    environment = open_environment("CalendarMeetingPrepAndNotify:V3", seed=0)
    with serve(environment) as url:
        yield environment, url


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def perform_action(page, action):
    """Perform `action` with only the mouse and the keyboard, as a browser agent would."""
    element = page.locator(f'[data-index="{action.index}"]')
    match action.action_type:
        case "click":
            element.click()
        case "input_text":
            element.get_by_role("textbox").fill(action.text)
            page.keyboard.press("Enter")
        case "open_app":
            click_button(page, "System home")
            click_button(page, action.app_name)
        case "scroll":
            click_button(page, f"Scroll {action.direction}")
        case "navigate_back":
            click_button(page, "System back")
        case "answer":
            page.get_by_label("Your answer").fill(action.text)
            click_button(page, "Answer")


@pytest.mark.parametrize("task", ["ExpensePurgeHousingFoodLogMarkor", "AskWorkoutDistance"])
def test_a_task_can_be_passed_through_the_page_alone(page, solve_task, task):
    environment = open_environment(task, seed=0)
    with serve(environment) as url:
        page.goto(url)
        expect(page.locator("#goal")).to_have_text(environment.goal)
        for step in solve_task(task)[1].steps:
            assert environment.phone.tree.text() == step.prompt.screen
            perform_action(page, step.action)
    assert environment.score() == 1


def test_a_form_keeps_what_was_filled_in_without_enter_and_shows_it_as_text(page, served_phone):
    environment, url = served_phone
    page.goto(url)
    click_button(page, "Calendar")
    click_button(page, "New event")
    page.get_by_label("Title").fill(MARKUP)
    page.get_by_role("switch", name="Notify").click()
    click_button(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("Date is required")
    page.get_by_label("Date").fill("2027-04-01")
    page.get_by_label("Time").fill("09:00")
    click_button(page, "Save")
    saved = list(environment.phone.data["Calendar"].values())[-1]
    assert (saved["Title"], saved["Time"], saved["Notify"]) == (MARKUP, "09:00", "on")
    expect(page.get_by_role("status")).to_contain_text(MARKUP)
    expect(page.locator("#injected")).to_have_count(0)


def test_hidden_rows_are_reached_by_the_wheel_and_the_keyboard(page, served_phone):
    page.goto(served_phone[1])
    click_button(page, "Calendar")
    assert page.locator(".row").count() <= 12
    page.mouse.wheel(0, 300)
    expect(page.locator(".label")).not_to_contain_text("Rows 1-")
    page.keyboard.press("PageUp")
    expect(page.locator(".label")).to_contain_text("Rows 1-")


def test_click_on_a_stale_screen_has_no_effect(page, served_phone):
    environment, url = served_phone
    page.goto(url)
    environment.act(Action("open_app", app_name="Tasks"))
    before = environment.phone.tree
    click_button(page, "Contacts")
    expect(page.get_by_role("alert")).to_contain_text("nothing was done")
    expect(page.locator(".title")).to_have_text("Tasks")
    assert environment.phone.tree == before


def test_requests_with_a_wrong_path_origin_or_host_are_rejected(served_phone):
    environment, url = served_phone
    screen = httpx.get(f"{url}state").json()["screen"]
    body = {"screen": screen, "actions": [{"action_type": "open_app", "app_name": "Tasks"}]}
    assert url.startswith("http://127.0.0.1:")
    for address, headers in [
        (httpx.URL(url).copy_with(path="/state"), {}),
        (f"{url}state", {"Origin": "http://localhost:1"}),
        (f"{url}state", {"Origin": "null"}),
        (f"{url}state", {"Host": "rebound.example"}),
    ]:
        assert httpx.get(address, headers=headers).status_code == 403
        assert httpx.post(address, headers=headers, json=body).status_code == 403
    assert environment.phone.tree.app == "Home"
    assert httpx.post(f"{url}state", json=body).json()["tree"]["app"] == "Tasks"
    assert "frame-ancestors 'none'" in httpx.get(url).headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"{", "truncated"),
        (b'{"screen": "", "actions": [{"action_type": "fly"}]}', "fly"),
        (b" " * 65_537, "at most 65,536 bytes"),
    ],
    ids=["truncated", "unknown", "large"],
)
def test_bad_request_response_states_the_cause(served_phone, content, cause):
    response = httpx.post(f"{served_phone[1]}state", content=content)
    assert response.status_code == 400 and cause in response.text


def test_port_in_use_is_named_in_the_error(served_phone):
    port = httpx.URL(served_phone[1]).port
    with pytest.raises(AtmemError, match=f"port {port}"), serve(served_phone[0], port):
        pass


def test_the_command_serves_until_ctrl_c_and_then_prints_the_measures():
    script = "from atmem_datascope.phone.web.command import app; app()"
    command = [sys.executable, "-c", script, "AddTask:V1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "DataScope phone" in httpx.get(process.stdout.readline().strip()).text
            process.send_signal(signal.SIGINT)
            assert json.loads(process.communicate(timeout=30)[0])["missed"] == 1
        finally:
            process.kill()
