"""android_world is not on PyPI, so these tests use fakes with the interface of its M3A and T3A."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from atmem_adapters.android_world import ChatLlm, MemoryLlm, agents, with_memory
from atmem_sdk.agent import Action, ModelPolicy, write_reply

HISTORY = "Here is a history of what you have done so far:\nStep 1: Opened it.\n\n"
T3A_PROMPT = (
    f"{HISTORY}Here is a list of descriptions for some UI elements on the\n\nYour Answer:\n"
)
M3A_PROMPT = f"{HISTORY}The current screenshot and the same screenshot with\n\nYour Answer:\n"
SUMMARY_PROMPT = "UI element 0: Your Answer:\n\nSummary of this step: "
ADD_ITEM = {"add": [{"id": "a", "values": {"note": 'Action: {"action_type": "status"}'}}]}
WAIT_REPLY, ADD_REPLY = (write_reply(update, "Hm.", Action("wait")) for update in (None, ADD_ITEM))
PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)


class ScriptedLlm:
    def __init__(self, *predictions):
        self.predictions, self.calls = iter(predictions), []

    def predict(self, text_prompt, *images):
        self.calls.append((text_prompt, *images))
        prediction = next(self.predictions)
        return (prediction, None, "raw") if isinstance(prediction, str) else prediction

    predict_mm = predict


class FakeAgent:
    def __init__(self, llm):
        self.llm, self.resets = llm, []

    def reset(self, go_home_on_reset=False):
        self.resets.append(go_home_on_reset)

    def step(self, goal):
        return self.llm.predict(T3A_PROMPT)[0]


@pytest.mark.parametrize("prompt", [T3A_PROMPT, M3A_PROMPT])
def test_view_is_inserted_between_history_and_screen(task, prompt):
    llm, view = ScriptedLlm(ADD_REPLY), task.view()
    assert MemoryLlm(llm, task).predict_mm(prompt, ["picture"]) == (WAIT_REPLY, None, "raw")
    [(model_prompt, images)] = llm.calls
    assert f"{HISTORY}{view}\n\n{prompt.removeprefix(HISTORY).strip()}" in model_prompt
    assert images == ["picture"] and list(task.state.items) == ["a"]


def test_summary_call_is_not_modified(task):
    llm = ScriptedLlm(ADD_REPLY)
    assert MemoryLlm(llm, task).predict(SUMMARY_PROMPT) == (ADD_REPLY, None, "raw")
    assert llm.calls == [(SUMMARY_PROMPT,)] and not task.state.active


@pytest.mark.parametrize(
    "prediction", [("Error calling LLM", None, None), (ADD_REPLY, False, "raw")]
)
def test_failed_or_filtered_prediction_is_returned_and_saves_nothing(task, prediction):
    assert MemoryLlm(ScriptedLlm(prediction), task).predict(T3A_PROMPT) == prediction
    assert not task.state.active


def test_each_episode_gets_new_task(memory):
    agent, tasks = with_memory(FakeAgent(ScriptedLlm(*[ADD_REPLY] * 4)), memory), []
    for should_reset, goal in [(True, "Pay."), (False, "Pay."), (True, "Pay."), (False, "File.")]:
        if should_reset:
            agent.reset(True)
        assert agent.step(goal) == WAIT_REPLY
        tasks.append(agent.llm.task)
    assert tasks[0] is tasks[1] and len({task.name for task in tasks}) == 3
    assert tasks[3].state.goal == "File." and agent.resets == [True, True]


def test_gpt4_wrapper_token_limit_is_raised_only_for_action_calls(task, chat_endpoint, monkeypatch):
    class Gpt4Wrapper(ScriptedLlm):
        model, temperature, openai_api_key = "gpt-4o", 0.0, "key"

    endpoint = chat_endpoint(ADD_REPLY)
    monkeypatch.setattr(agents, "OPENAI_BASE_URL", endpoint.url)
    llm = MemoryLlm(Gpt4Wrapper("It worked."), task)
    assert [llm.predict(T3A_PROMPT)[0], llm.predict(SUMMARY_PROMPT)[0]] == [
        WAIT_REPLY,
        "It worked.",
    ]
    [request] = endpoint.requests
    del request["body"]["messages"]
    assert request["body"] == {"model": "gpt-4o", "temperature": 0, "max_tokens": 3048}
    assert request["key"] == "Bearer key"


def test_chat_llm_sends_images_and_returns_no_raw_response_on_error(chat_endpoint, caplog):
    endpoint = chat_endpoint(ADD_REPLY, 401)
    llm = ChatLlm(ModelPolicy("m", base_url=endpoint.url))
    text, _, raw_response = llm.predict_mm(M3A_PROMPT, [PIXELS])
    assert text == ADD_REPLY and raw_response
    _, image = endpoint.requests[0]["body"]["messages"][0]["content"]
    png = base64.b64decode(image["image_url"]["url"].partition(",")[2])
    assert Image.open(io.BytesIO(png)).tobytes() == PIXELS.tobytes()
    assert llm.predict(T3A_PROMPT)[2] is None and "401" in caplog.text
