"""The invoice benchmark scores a scripted model, served on loopback, from the ledger."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from benchmarks.invoices import ledger, report
from benchmarks.invoices.job import generate_invoices
from benchmarks.invoices.metering import Usage
from benchmarks.invoices.runner import RunConfig, RunResult, run_condition
from benchmarks.invoices.scoring import Score

ROOT = Path(__file__).parents[2]


def build_completion(payments, reply_index):
    calls = [
        {
            "id": f"call_{reply_index}_{index}",
            "type": "function",
            "function": {
                "name": "pay_invoice",
                "arguments": json.dumps({"number": number, "amount": amount}),
            },
        }
        for index, (number, amount) in enumerate(payments)
    ]
    message = {"role": "assistant", "content": "" if calls else "All paid.", "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    return {"id": f"reply_{reply_index}", "model": "m", "choices": [choice], "usage": usage}


@contextmanager
def serve_script(replies, status_code=200):
    """Serve a model whose Nth reply makes the payments in `replies[N]`, and which then stops."""

    class RequestHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            assert request["temperature"] == 0
            index = sum(message["role"] == "assistant" for message in request["messages"])
            payments = replies[index] if index < len(replies) else []
            self.send_response(status_code)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(build_completion(payments, index)).encode())

    with HTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def list_payments(row_count):
    return [(invoice.number, invoice.amount) for invoice in generate_invoices(row_count, seed=0)]


def test_the_command_counts_each_kind_of_error(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    exact, padded, duplicate, incorrect, malformed, *_missed = list_payments(8)
    replies = [
        [exact, (padded[0], padded[1] + "0"), duplicate, (incorrect[0], "1.00")],
        [duplicate, (malformed[0], "all of it"), ("INV-0", "5.00")],
    ]
    command = [sys.executable, "-m", "benchmarks.invoices", "--model", "m", "--out", tmp_path]
    command += ["--conditions", "todo-list", "--rows", "8", "--seeds", "0"]
    with serve_script(replies) as url:
        table = subprocess.check_output([*command, "--base-url", url], cwd=ROOT, text=True)
    [run] = report.load_runs(tmp_path)
    assert run.score == Score(paid_once=2, paid_twice=1, missed=3, wrong_amount=2, unlisted=1)
    assert "| todo-list | 8 | 1 | 0 | 2 of 8 | 1 | 3 | 2 | 1 | 3 | 300 | 30 |" in table


def test_a_resumed_checkpoint_repeats_only_the_interrupted_payment(tmp_path):
    with serve_script([[payment] for payment in list_payments(4)]) as url:
        run = run_condition(RunConfig("m", "no-memory", 4, crash_count=1, seed=0), url, tmp_path)
    assert run.score == Score(paid_once=3, paid_twice=1)
    assert (run.kill_count, run.exit_code, run.usage) == (1, 0, Usage(5, 500, 50))


@pytest.mark.parametrize("condition", ["middleware", "middleware-bound", "process"])
def test_our_conditions_ignore_a_doubled_call(tmp_path, condition):
    with serve_script([list_payments(2) * 2]) as url:
        run = run_condition(RunConfig("m", condition, 2, crash_count=0, seed=0), url, tmp_path)
    assert (run.score, run.exit_code) == (Score(paid_once=2), 0)


def test_a_model_that_never_stops_reaches_the_call_limit(tmp_path):
    with serve_script([list_payments(1)] * 100) as url:
        run = run_condition(RunConfig("m", "no-memory", 1, crash_count=0, seed=0), url, tmp_path)
    assert (run.usage.model_calls, run.exit_code, run.score) == (14, 1, Score(paid_twice=1))


def test_an_unavailable_model_is_an_error_and_not_a_score(tmp_path):
    config = RunConfig("m", "no-memory", 1, crash_count=0, seed=0)
    with serve_script([], 404) as url, pytest.raises(ConnectionError, match="is unavailable"):
        run_condition(config, url, tmp_path)


def test_is_paid_reads_the_ledger(tmp_path, monkeypatch):
    monkeypatch.setenv(ledger.LEDGER_PATH_VARIABLE, str(tmp_path / "ledger.jsonl"))
    assert not ledger.is_paid(SimpleNamespace(id="INV-10"))
    ledger.pay_invoice("INV-10", "5.00")
    assert ledger.is_paid(SimpleNamespace(id="INV-10"))
    assert not ledger.is_paid(SimpleNamespace(id="INV-1"))


def test_a_run_replaces_only_the_stored_run_with_its_config(tmp_path):
    for seed, paid_once in [(0, 1), (1, 2), (0, 3)]:
        config = RunConfig("m", "no-memory", 3, crash_count=0, seed=seed)
        score = Score(paid_once=paid_once, missed=3 - paid_once)
        report.save_run(RunResult(config, score, Usage(), 1.0, 0, 0), tmp_path)
    table = report.format_table(report.load_runs(tmp_path))
    assert "| no-memory | 3 | 2 | 0 | 5 of 6 | 0 | 1 |" in table


def test_guide_shows_the_stored_results():
    table = report.format_table(report.load_runs(ROOT / "benchmarks/results"))
    assert table in (ROOT / "docs/process.md").read_text()
