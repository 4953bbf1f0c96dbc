import json
import re
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest

from atmem_adapters.miniwob import MiniWob
from atmem_sdk.agent import Action

pytestmark = pytest.mark.usefixtures("chromium")

RUN_ARGUMENTS = "run", "--env", "miniwob:social-media-all", "--task", "t", "--json"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def find_element_index(page, text):
    return int(re.search(rf"\[(\d+)\] {text}", page.observe().text)[1])


@pytest.mark.parametrize("seed", range(20))
def test_scripted_policy_passes_social_media_all(cli, seed):
    dialect = "snapshot" if seed % 4 == 0 else "delta"
    result = json.loads(
        cli(*RUN_ARGUMENTS, "--policy", "social-media", "--seed", seed, "--dialect", dialect).stdout
    )
    assert (result["ending"], result["score"]) == ("done", 1)


def test_page_cannot_be_resumed(cli):
    cli(*RUN_ARGUMENTS, "--policy", "social-media", "--max-steps", 1)
    assert (
        "ends with its browser" in cli(*RUN_ARGUMENTS, "--policy", "social-media", status=1).stderr
    )


def test_seed_determines_page_and_early_submission_fails():
    with (
        closing(MiniWob("social-media-all", seed=3)) as page,
        closing(MiniWob("social-media-all", seed=3)) as same_seed_page,
    ):
        assert (page.goal, page.observe().text) == (
            same_seed_page.goal,
            same_seed_page.observe().text,
        )
        assert page.identity != same_seed_page.identity
        assert page.observe(screenshot=True).screenshot.size == (160, 210)
        assert "Submit" not in page.observe().text
        assert page.act(Action("click", index=99)) == "There is no element 99 on this screen."
        assert page.act(Action("click", x=500, y=5)) == "That point is outside the screen."
        while page.act(Action("swipe", direction="up")) is None:
            pass
        page.act(Action("click", index=find_element_index(page, 'button "Submit"')))
        assert (page.score(), "has ended" in page.observe().text) == (0, True)


def test_typing_replaces_or_appends():
    with closing(MiniWob("enter-text")) as page:
        expected_text, field_index = (
            re.search('"(.*)"', page.goal)[1],
            find_element_index(page, "input:text"),
        )
        page.act(Action("input_text", index=field_index, text="wrong"))
        page.act(Action("input_text", index=field_index, text=expected_text[:2], clear_text=True))
        page.act(Action("input_text", index=field_index, text=expected_text[2:]))
        page.act(Action("click", index=find_element_index(page, "button")))
        assert page.score() == 1


def test_typing_selects_dropdown_option():
    with closing(MiniWob("choose-list")) as page:
        expected_text, field_index = (
            re.search("Select (.*) from", page.goal)[1],
            find_element_index(page, "select"),
        )
        assert (
            page.act(Action("input_text", index=field_index, text="?"))
            == "The list has no such option."
        )
        page.act(Action("input_text", index=field_index, text=expected_text))
        page.act(Action("click", index=find_element_index(page, "button")))
        assert page.score() == 1


@pytest.fixture
def model_server(free_port):
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        SMOLLM,
        "--dtype",
        "float32",
    ]
    url = f"http://127.0.0.1:{free_port}"
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(free_port)]) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health").is_success:
                        break
                time.sleep(0.5)
            yield f"{url}/v1"
        finally:
            server.kill()


def test_episode_with_real_model_server_ends_without_error(cli, model_server, tmp_path):
    model = "--model", SMOLLM, "--base-url", model_server, "--max-tokens", 24, "--timeout", 300
    result = json.loads(
        cli(*RUN_ARGUMENTS, *model, "--max-steps", 2, "--record", "run.json").stdout
    )
    steps = json.loads((tmp_path / "run.json").read_text())["trajectory"]["steps"]
    assert result["steps"] == len(steps) > 0
    assert all(s["reply"]["text"] and s["reply"]["input_tokens"] > 1_000 for s in steps)
