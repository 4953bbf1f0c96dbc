import asyncio

import pytest

from atmem_sdk import Memory, Refused
from atmem_sdk.errors import NoUsableReply
from atmem_sdk.protocol.instructions import build_instructions
from atmem_sdk.protocol.turn import ParsedReply, TurnSettings
from atmem_sdk.runtime.turn_driver import TurnDriver

ACT = ParsedReply("click", intent="act")
STOP = ParsedReply("All done.")


@pytest.fixture
def task():
    with Memory(":memory:") as memory:
        task = memory.task("t")
        task.add_many([{"n": "a"}, {"n": "b"}], id_field="n")
        yield task


def play(driver, *replies, key=None):
    script, asks = iter(replies), []
    result = driver.run_turn(lambda ask: asks.append(ask) or next(script), lambda r: r, key=key)
    assert next(script, None) is None
    return result, asks


def test_a_block_is_applied_and_stripped(task):
    reply = ParsedReply('<task_memory>{"finish": ["a"]}</task_memory> click', intent="act")
    result, asks = play(TurnDriver(task), reply)
    assert (result.text, result.is_released, result.ending) == ("click", True, None)
    assert "2 remaining" in asks[0].view
    assert task.state.items["a"].status == "finished"


def test_all_carriers_of_one_reply_are_saved_or_refused_together(task):
    block = '<task_memory>{"finish": ["a"]}</task_memory>'
    bad, good = (ParsedReply(block, [{"finish": [id]}], "act") for id in ("nope", "b"))
    result, asks = play(TurnDriver(task), bad, good)
    assert "2 remaining" in asks[1].view
    assert "nope" in result.withheld[0].feedback
    assert task.history()[-1].update.finish == ["a", "b"]


@pytest.mark.parametrize("updates", [["[1]"], ["{"], [{"find": "a"}, {"find": "b"}], [7]])
def test_three_refusals_release_nothing(task, updates):
    before = task.state.version
    with pytest.raises(NoUsableReply, match="3 times"):
        play(TurnDriver(task), *[ParsedReply("click", updates, "act")] * 3)
    assert task.state.version == before


def test_the_reader_may_refuse(task):
    def read(reply):
        raise Refused("Write an action.")

    with pytest.raises(NoUsableReply, match="Write an action"):
        TurnDriver(task).run_turn(lambda ask: "", read)


def test_an_update_alone_is_answered_with_a_new_view(task):
    alone = ParsedReply('<task_memory>{"finish": ["a"]}</task_memory>')
    result, asks = play(TurnDriver(task), alone, ParsedReply("Looking.", ['{"find": "b"}']), ACT)
    assert [withheld.reason_code for withheld in result.withheld] == ["saved", "saved"]
    assert '"b" matches 1' in asks[2].view


def test_endless_updates_end(task):
    with pytest.raises(NoUsableReply, match="25 times"):
        TurnDriver(task).run_turn(lambda ask: ParsedReply(updates=[{}]), lambda r: r)


def test_tries_to_stop_count_across_calls_and_end_as_incomplete(task):
    driver = TurnDriver(task)
    for _ in range(2):
        result, _ = play(driver, STOP, ACT)
        assert 'item "a"' in result.withheld[0].feedback
    result, _ = play(driver, STOP)
    assert (result.ending, result.is_released, task.state.complete) == ("incomplete", False, False)
    assert play(driver, STOP, ACT)[0].ending is None


def test_without_the_guard_an_early_stop_is_released_but_no_success(task):
    result, _ = play(TurnDriver(task, settings=TurnSettings(guard=False)), STOP)
    assert (result.ending, result.is_released) == ("incomplete", True)


def test_a_worker_never_marks_the_task_complete(task):
    worker = TurnDriver(task, settings=TurnSettings(guard=False, completes_task=False))
    assert play(worker, STOP)[0].ending == "incomplete"
    result, _ = play(worker, ParsedReply("", [{"finish": ["a", "b"]}], "stop"))
    assert (result.ending, task.state.complete) == ("done", False)


def test_a_stop_completes_the_task_and_lists_what_was_skipped(task):
    update = {"finish": ["a"], "skip": [{"id": "b", "reason": "paid"}]}
    result, _ = play(TurnDriver(task), ParsedReply("", [update], "stop"))
    assert (result.ending, result.skipped, task.state.complete) == ("done", {"b": "paid"}, True)


@pytest.mark.parametrize(("key", "ending"), [("ask", "paused"), ("give_up", "gave_up")])
def test_asking_or_giving_up_takes_no_action(task, key, ending):
    result, _ = play(TurnDriver(task), ParsedReply("click", [{key: "Why?"}], "act"))
    assert (result.ending, result.is_released, result.reason) == (ending, False, "Why?")


def test_a_retried_call_applies_the_same_update_once_and_a_new_one_too(task):
    driver, add = (
        TurnDriver(task),
        ParsedReply("", [{"add": [{"id": "c", "values": {"n": "c"}}]}], "act"),
    )
    finish = ParsedReply("", [{"finish": ["c"]}], "act")
    reopen = ParsedReply("", [{"reopen": [{"id": "c", "reason": "bounced"}]}], "act")
    for key, reply in [("1", add), ("2", finish), ("3", reopen), ("4", finish), ("3", reopen)]:
        play(driver, reply, key=key)
    assert task.state.items["c"].status == "finished"
    play(driver, ParsedReply("", [{"finish": ["a"]}], "act"), key="3")
    assert task.state.items["a"].status == "finished"


def test_the_async_driver_runs_the_same_flow(task):
    script = iter([STOP, ParsedReply("Done.", [{"finish": ["a", "b"]}], "stop")])

    async def call(ask):
        return next(script)

    result = asyncio.run(TurnDriver(task).arun_turn(call, lambda r: r))
    assert (result.ending, [withheld.reason_code for withheld in result.withheld]) == (
        "done",
        ["stop_rejected"],
    )


def test_the_briefing_names_the_carrier():
    assert '"task_memory" property' in build_instructions("property")
