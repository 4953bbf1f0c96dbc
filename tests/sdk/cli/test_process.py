"""`atmem-sdk process`, with a scripted model behind a real HTTP server."""

import csv
import json
import signal

import pytest

TOOLS_SOURCE = '''
import os
import signal
from decimal import Decimal
from pathlib import Path

from atmem_sdk import Item, PermanentItemError

LEDGER = Path("ledger.txt")


def pay(number: str, amount: Decimal) -> dict:
    """Pay one invoice."""
    if number == os.environ.get("CLOSED"):
        raise PermanentItemError("=The account is closed")
    with LEDGER.open("a") as ledger:
        print(number, amount, file=ledger)
    if number == os.environ.get("SIGNAL_AT"):
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    return {"receipt": f"R{number}"}


async def pay_item(item: Item) -> dict:
    """Pay one invoice."""
    return pay(item.id, item.values["Amount"])


def is_paid(item):
    return LEDGER.exists() and f"{item.id} " in LEDGER.read_text()
'''
INVOICES_CSV = "Number;Vendor;Amount\n001;Acme;12.50\n002;Bolt;8.00\n003;Cole;30.00\n"
EXPECTED_LEDGER = ["001 12.50", "002 8.00", "003 30.00"]


def build_reply(*calls, text=None, finish_reason="tool_calls"):
    tool_calls = [
        {"id": f"c{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text, "tool_calls": tool_calls}
    return 200, {}, json.dumps({"choices": [{"message": message, "finish_reason": finish_reason}]})


def read_rows(request):
    lines = [line for line in request["system"].split("\n") if line.startswith("{")]
    return [json.JSONDecoder().raw_decode(line)[0] for line in lines]


def pay_rows(request):
    """Call the first tool for each row, with the amount as a JSON number."""
    function = request["body"]["tools"][0]["function"]
    if function["name"] == "pay_item":
        return build_reply(
            *(("pay_item", json.dumps({"id": row["id"]})) for row in read_rows(request))
        )
    template = '{{"number": "{number}", "amount": {Amount}}}'
    return build_reply(*(("pay", template.format(**row)) for row in read_rows(request)))


@pytest.fixture
def run_process(cli, tmp_path, chat_endpoint):
    (tmp_path / "payments.py").write_text(TOOLS_SOURCE)
    (tmp_path / "march.csv").write_text(INVOICES_CSV)
    endpoint = chat_endpoint(pay_rows)

    def run(*arguments, file="march.csv", tool="payments:pay", **options):
        model = "--model", "m", "--base-url", endpoint.url, "--lease-seconds", "1"
        return cli("process", file, "--tool", tool, *model, *arguments, **options)

    run.endpoint = endpoint
    return run


def read_ledger(directory):
    path = directory / "ledger.txt"
    return sorted(path.read_text().splitlines()) if path.exists() else []


def read_results(directory):
    with (directory / "march.results.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["id"]: row for row in csv.DictReader(file)}


def test_each_row_is_paid_once_however_often_it_runs(run_process, tmp_path, db):
    first = run_process("--db", db, "--instructions", "Pay March.")
    assert "3 finished" in first.stdout and "0/3" in first.stderr
    assert json.loads(run_process("--db", db, "--json").stdout)["finished_count"] == 3
    assert (read_ledger(tmp_path), len(run_process.endpoint.requests)) == (EXPECTED_LEDGER, 3)
    assert read_results(tmp_path)["002"]["result"] == '{"receipt":"R002"}'
    assert run_process.endpoint.requests[0]["system"].startswith(
        "Pay March.\nCall pay for this item."
    )


def test_an_async_tool_takes_the_item_in_batches(run_process, tmp_path):
    options = "--id-field", "number", "--batch-size", "2", "--concurrency", "2"
    run_process(*options, tool="payments.py:pay_item")
    assert (read_ledger(tmp_path), len(run_process.endpoint.requests)) == (EXPECTED_LEDGER, 2)


def test_a_killed_run_resumes_and_repeats_nothing(run_process, tmp_path):
    run_process(env={"SIGNAL_AT": "002", "SIGNAL": "9"}, status=-signal.SIGKILL)
    assert "1 in doubt" in run_process(status=1).stdout
    assert read_results(tmp_path)["002"]["status"] == "in doubt"
    run_process("--verify", "payments:is_paid")
    assert read_ledger(tmp_path) == EXPECTED_LEDGER


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_after_the_current_row(run_process, tmp_path, signal_number):
    stopped = run_process(
        "--rate", "2", env={"SIGNAL_AT": "001", "SIGNAL": str(int(signal_number))}, status=130
    )
    assert "1 finished, 2 remaining" in stopped.stdout
    assert read_results(tmp_path)["001"]["status"] == "finished"


def test_a_failed_row_is_reported_until_it_is_retried(run_process, tmp_path):
    assert "002: =The account is closed" in run_process(env={"CLOSED": "002"}, status=1).stdout
    assert read_results(tmp_path)["002"]["error"] == "'=The account is closed"
    run_process(status=1)
    run_process("--retry-failed")
    assert read_ledger(tmp_path) == EXPECTED_LEDGER


def test_invalid_model_calls_cause_no_duplicate_or_wrong_payment(run_process, tmp_path):
    valid_call = "pay", '{"number": "001", "amount": 12.5}'
    run_process.endpoint.answers = [
        build_reply(valid_call, finish_reason="length"),
        build_reply(("skip_item", '{"item_id": "002", "reason": "Disputed"}')),
        build_reply(text="I have paid it.", finish_reason="stop"),
        build_reply(
            *(("pay", '{"number": "003", "amount": 300}'), ("pay", '{"number": "003"'), valid_call),
            *(("pay", '{"number": "999", "amount": 1}'), ("wire", "{}"), ("pay", "[]")),
        ),
        build_reply(*[("pay", '{"number": "003", "amount": "30.00"}')] * 2),
    ]
    report = json.loads(run_process("--max-attempts", "1", "--json", status=1).stdout)
    assert [report[f"{status}_count"] for status in ("finished", "skipped", "failed")] == [1, 1, 1]
    assert read_ledger(tmp_path) == ["003 30.00"]
    results = [
        message["content"] for message in run_process.endpoint.requests[-1]["body"]["messages"][-6:]
    ]
    assert all(result.startswith("Refused.") for result in results)


def test_an_endpoint_failure_uses_no_attempt(run_process, tmp_path):
    run_process.endpoint.answers = [401, pay_rows]
    assert "answered 401" in run_process("--max-attempts", "1", status=1).stderr
    run_process()
    assert read_ledger(tmp_path) == EXPECTED_LEDGER


def test_only_approved_rows_are_paid(run_process, cli, tmp_path):
    assert "3 awaiting approval" in run_process("--requires-approval", status=1).stdout
    cli("tasks", "approve", "march", "002")
    run_process("--requires-approval", status=1)
    assert read_ledger(tmp_path) == ["002 8.00"]


def test_a_renamed_file_is_not_paid_again(run_process, tmp_path):
    run_process()
    (tmp_path / "march (1).csv").write_text(INVOICES_CSV)
    assert "--task 'march' to resume" in run_process(file="march (1).csv", status=1).stderr
    run_process("--task", "march", file="march (1).csv")
    assert read_ledger(tmp_path) == EXPECTED_LEDGER


def test_a_row_that_was_deleted_from_the_file_is_not_paid(run_process, cli, tmp_path):
    cli("tasks", "import", "march.csv", "--task", "march", "--id-field", "number")
    (tmp_path / "march.csv").write_text(INVOICES_CSV.replace("002;Bolt;8.00\n", ""))
    assert "['002']" in run_process(status=1).stderr
    assert read_ledger(tmp_path) == []


@pytest.mark.parametrize(
    ("arguments", "tool", "expected"),
    [
        ((), "payments:nope", "Cannot load 'payments:nope'"),
        (("--id-field", "Vendor"), "payments:pay", "Check --tool and --id-argument"),
        (("--id-argument", "amount", "--id-field", "no"), "payments:pay", 'no column "no"'),
        (("--results", "march.csv"), "payments:pay", "would overwrite"),
    ],
)
def test_bad_options_are_named_before_any_call(run_process, tmp_path, arguments, tool, expected):
    assert expected in run_process(*arguments, tool=tool, status=1).stderr
    assert (run_process.endpoint.requests, (tmp_path / "march.csv").read_text()) == (
        [],
        INVOICES_CSV,
    )
