from decimal import Decimal

from playwright.sync_api import expect

from atmem_sdk.state import Update

UPDATE_DESCRIPTIONS = [
    ({"goal": "Pay"}, ["Set the goal: Pay"]),
    ({"environment": "phone"}, ["Began in the environment phone"]),
    ({"constraints": ["Once"]}, ["Added the constraint Once"]),
    ({"sources": ["inbox", "old"]}, ["Listed 2 sources: inbox, old"]),
    ({"fields": ["n"], "lock": True}, ["Declared the field n", "Locked the fields"]),
    ({"add": [{"id": "a", "values": {"n": 1}}]}, ["Added a with n: 1"]),
    ({"add": [{"id": id, "values": {"n": 2}} for id in "bc"]}, ["Added 2 items: b, c"]),
    ({"amend": [{"id": "a", "values": {"n": 3}}]}, ["Amended a to n: 3"]),
    ({"widen": {"fields": ["m"], "reason": "Tax"}}, ["Widened the fields by m: Tax"]),
    ({"read": ["inbox"]}, ["Read the source inbox"]),
    ({"skip_sources": [{"id": "old", "reason": "Stale"}]}, ["Skipped the source old: Stale"]),
    ({"phase": "execute", "start": ["a"]}, ["Moved to the execute phase", "Started a"]),
    ({"reopen": [{"id": "a", "reason": "Timed out"}]}, ["Reopened a: Timed out"]),
    ({"claim": {"id": "b", "seconds": 300}}, ["Claimed b for 5 minutes"]),
    ({"renew": {"id": "b", "seconds": 90.5}}, ["Renewed the claim on b for 90.5 seconds"]),
    (
        {"resolve": [{"id": "a", "done": False}], "finish": ["a", "b"], "find": "c"},
        ["Resolved a as not done", "Finished 2 items: a, b", "Looked up c"],
    ),
    (
        {"skip": [{"id": "c", "reason": "Void"}], "ask": "More?", "give_up": "Locked out"},
        ["Skipped c: Void", "Asked the user: More?", "Gave up: Locked out"],
    ),
    ({"retry_policy": {"max_attempts": 5}}, ["Set the retry policy to max_attempts: 5"]),
    (
        {"bind": [{"name": "pay", "id_argument": "n", "step": "one", "requires_approval": True}]},
        ["Bound the tool pay as the step one (requires approval)"],
    ),
    ({"add": [{"id": id, "values": {"n": 4, "m": 0}} for id in "de"]}, ["Added 2 items: d, e"]),
    (
        {
            "request_approval": [
                {"id": "d", "tool": "pay", "arguments": {"n": Decimal("4.00")}},
                {"id": "e", "tool": "pay"},
            ]
        },
        [
            "Requested approval to call pay for d with n: 4.00",
            "Requested approval to call pay for e",
        ],
    ),
    (
        {"approve": ["d"], "reject": [{"id": "e", "reason": "No"}], "expected_version": 99},
        ["Approved the call for d", "Rejected the call for e: No"],
    ),
    ({"begin": [{"id": "d", "seconds": 300, "kind": "reservation"}]}, ["Reserved d"]),
    (
        {
            "release": ["d"],
            "begin": [{"id": "d", "seconds": 300, "tool": "pay"}],
            "attempt_tokens": {"d": 1},
        },
        ["Released d", "Called pay for d"],
    ),
    (
        {"fail": [{"id": "d", "error": "Busy", "kind": "retryable"}]},
        ["An attempt on d failed with no effect: Busy"],
    ),
    ({"fail": [{"id": "d", "error": "Closed"}]}, ["Failed d: Closed"]),
    (
        {"unbind": ["pay"], "finish": ["d"], "results": {"d": {"sum": Decimal("4.00")}}},
        ["Unbound the tool pay", 'Finished d with the result {"sum": 4.00}'],
    ),
    ({"item_schema": {"properties": {"n": {}, "m": {}}}}, ["Set the items' type"]),
    ({"complete": True}, ["Marked the task complete"]),
]


def test_every_update_key_has_a_description(page, open_page, memory):
    assert {key for update, _ in UPDATE_DESCRIPTIONS for key in update} == set(
        Update.__struct_fields__
    )
    task = memory.task("all")
    for update, _ in UPDATE_DESCRIPTIONS:
        task.update(update)
    open_page(task="all", tab="timeline")
    expect(page.locator(".change")).to_have_text(
        [line for _, lines in UPDATE_DESCRIPTIONS[::-1] for line in lines]
    )


def test_step_shows_its_author_and_time(page, open_page, memory):
    memory.task("who", run="r1").add({}, id="a")
    memory.task("who", run="r2").observe({"start": ["a"]})
    task = memory.task("who", run="r3", actor="nightly")
    task.observe({"finish": ["a"]})
    task.complete()
    open_page(task="who", tab="timeline")
    expect(page.locator(".step-author")).to_contain_text(
        ["nightly", "Model, through nightly in run r3", "Model in run r2", "Caller in run r1"]
    )
    get_timestamp = "(time) => Date.parse(time.dateTime) / 1000"
    assert abs(page.locator("time").first.evaluate(get_timestamp) - task.history()[-1].at) < 0.01


def test_new_steps_are_loaded_and_pagination_skips_none(page, open_page, memory):
    task = memory.task("long")

    def add_items(start, end):
        for number in range(start, end):
            task.add({}, id=f"n{number}")

    def expect_steps(first, last):
        lines = [f"Added n{number}" for number in range(first, last - 1, -1)]
        expect(page.locator(".change")).to_have_text(lines)

    open_page(task="long", tab="timeline")
    expect(page.get_by_text("No steps")).to_be_visible()
    add_items(1, 49)
    expect_steps(48, 1)
    add_items(49, 53)
    expect_steps(52, 3)
    add_items(53, 121)
    expect_steps(120, 71)
    for link, first, last in [("Older", 70, 21), ("Older", 20, 1), ("Newer", 70, 21)]:
        page.get_by_role("link", name=link).click()
        expect_steps(first, last)


def test_long_item_history_continues_in_the_timeline(page, open_page, invoices_task):
    for _ in range(50):
        invoices_task.renew("claimed", lease=3600)
    open_page(task="invoices", item="claimed")
    page.get_by_role("link", name="Older steps").click()
    expect(page.locator(".change")).to_have_text(
        ["Claimed claimed for 1 hour", "Added claimed with id: claimed, amount: 1"]
    )
