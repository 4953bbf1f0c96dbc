import json
import re
from decimal import Decimal

import pytest

from atmem_sdk import Memory

MARKUP = "[red]x[/] \x1b[2J"


@pytest.fixture
def run_tasks(cli, db, memory):
    task = memory.task("march", goal="Reimburse")
    task.add_many([{"n": n, "sum": Decimal("12.50")} for n in ("007", "b", "c")], id_field="n")
    task.update({"skip": [{"id": "b", "reason": MARKUP}], "start": ["c"], "sources": ["inbox"]})
    return lambda *arguments, **options: cli("tasks", *arguments, "--db", db, **options)


def test_json_output_of_list_show_log_and_delete(run_tasks):
    [listed] = json.loads(run_tasks("list", "--json").stdout)
    assert (listed["name"], listed["remaining"], listed["skipped"]) == ("march", 2, 1)
    assert listed["in_doubt"] == 1
    output = json.loads(run_tasks("show", "march", "--json").stdout, parse_float=str)
    assert output["in_doubt"] == ["c"]
    assert output["items"][0].items() >= {"id": "007", "status": "remaining"}.items()
    assert output["items"][0]["values"] == {"n": "007", "sum": "12.50"}
    log = json.loads(run_tasks("log", "march", "--json").stdout)
    assert (log[0]["update"], log[2]["version"]) == ({"goal": "Reimburse"}, 3)
    assert json.loads(run_tasks("delete", "march", "--json").stdout) == {"deleted": "march"}
    assert "no task 'march'" in run_tasks("show", "march", status=1).stderr


def test_table_output_escapes_markup_and_control_characters(run_tasks):
    assert "Reimburse" in run_tasks("list").stdout
    output = run_tasks("show", "march").stdout
    assert ("in doubt" in output, r"[red]x[/] \x1b[2J" in output) == (True, True)
    assert "2 more rows" in run_tasks("show", "march", "--limit", 1).stdout
    assert "Reimburse" not in run_tasks("log", "march", "--limit", 2).stdout


def test_show_filters_by_status_or_item(run_tasks):
    def list_ids(*options):
        output = json.loads(run_tasks("show", "march", "--json", *options).stdout)
        return [item["id"] for item in output["items"]]

    assert (list_ids("--status", "in-doubt"), list_ids("--item", "007")) == (["c"], ["007"])
    table = run_tasks("show", "march", "--status", "skipped", "--limit", 1).stdout
    assert ("[red]x" in table, "007" in table, "more rows" in table) == (True, False, False)
    assert "no item '7'. It has '007'." in run_tasks("log", "march", "--item", 7, status=1).stderr


def test_claim_is_shown_with_its_remaining_lease(run_tasks, memory):
    memory.task("march").claim(lease=900)
    output = json.loads(run_tasks("show", "march", "--json", "--status", "claimed").stdout)
    assert [item["id"] for item in output["items"]] == list(output["claimed"]) == ["007"]
    assert 700 < output["claimed"]["007"] <= 900 and output["in_doubt"] == ["c"]
    table = run_tasks("show", "march", env={"COLUMNS": "30"}).stdout
    assert re.search(r'007 +claimed, \d+ s left +{"n":"007","sum":12.50}', table)
    refusal = run_tasks("resolve", "march", "007", "--done", status=1).stderr
    assert re.search(r"claimed it, for [789]\d\d more seconds", refusal)


def test_refused_import_names_the_flag_that_resolves_it(cli, tmp_path):
    (tmp_path / "in.csv").write_text("No,Sum\n007,1.00\n008,2.00\nTotal,3.00\n")
    assert "--last-row 3," in cli("tasks", "import", "in.csv", "--task", "t", status=1).stderr


def test_list_does_not_create_a_database(cli, tmp_path):
    assert (
        cli("tasks", "list", status=1).stderr
        == f"Error: There is no database at {tmp_path}/tasks.db.\n"
    )
    assert list(tmp_path.iterdir()) == []


def test_update_commands_record_the_login_name_as_actor(run_tasks, memory):
    user_options = {"env": {"LOGNAME": "ann"}}
    assert (
        run_tasks("resolve", "march", "c", "--done", **user_options).stdout
        == "Item 'c' is finished.\n"
    )
    run_tasks("skip", "march", "007", "--reason", "paid", **user_options)
    run_tasks("reopen", "march", "c", "--reason", "not saved", **user_options)
    statuses = [item.status for item in memory.task("march").state.items.values()]
    assert statuses == ["skipped", "skipped", "remaining"]
    log = json.loads(run_tasks("log", "march", "--item", "c", "--json").stdout)
    assert [(entry["actor"], *entry["update"]) for entry in log] == [
        (None, "add"),
        (None, "start"),
        ("ann", "resolve"),
        ("ann", "reopen"),
    ]
    assert [add["id"] for add in log[0]["update"]["add"]] == ["c"]
    assert " ann " in run_tasks("log", "march", "--limit", 1).stdout


def test_complete_is_refused_while_the_task_has_blockers(run_tasks, memory):
    assert 'item "007"' in run_tasks("complete", "march", status=1).stderr
    memory.task("march").update({"finish": ["007", "c"], "read": ["inbox"]})
    assert "2 finished, 1 skipped, 0 failed" in run_tasks("complete", "march", status=3).stdout
    assert memory.task("march").state.complete


def test_long_task_list_is_paginated(cli, tmp_path):
    with Memory(tmp_path / "tasks.db", sync=False) as memory:
        for number in range(203):
            memory.task(f"task {number:03}")
    first = cli("tasks", "list")
    assert (len(first.stdout.splitlines()), "--after 'task 199'" in first.stderr) == (201, True)
    rest = json.loads(cli("tasks", "list", "--json", "--after", "task 000").stdout)
    assert len(rest) == 202


def test_import_is_idempotent_and_both_export_formats_work(cli, db, tmp_path):
    (tmp_path / "in.csv").write_bytes("Invoices\r\nNo;Name\r\n007;José\r\n".encode("cp1252"))
    command = ["tasks", "import", "in.csv", "--task", "t", "--id-field", "no", "--db", db]
    assert cli(*command).stdout.startswith("Added 1 item to 't'.\n")
    assert json.loads(cli(*command, "--json").stdout).items() >= {"added": 0, "present": 1}.items()
    assert '"007","remaining","","007","José"' in cli("tasks", "export", "t", "--db", db).stdout
    cli("tasks", "export", "t", "t.jsonl", "--db", db)
    cli("tasks", "import", "t.jsonl", "--db", "other.db")
    [item] = json.loads(cli("tasks", "show", "t", "--json", "--db", "other.db").stdout)["items"]
    assert (item["id"], item["values"]) == ("007", {"No": "007", "Name": "José"})
    assert "--format" in cli("tasks", "export", "t", "other.db", status=1).stderr
    overwrite_command = [
        "tasks",
        "export",
        "t",
        "other.db",
        "--format",
        "log",
        "--db",
        "./other.db",
    ]
    assert "is the database" in cli(*overwrite_command, status=1).stderr
