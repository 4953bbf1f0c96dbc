"""The example on 300 rows, with a scripted model that reads only the current request."""

import json
import re
import subprocess
import sys
from pathlib import Path

import openpyxl

from atmem_sdk.protocol import TOOL_NAME

EXAMPLE = Path(__file__).parents[3] / "examples" / "spreadsheet_agent.py"
IDS, DISPUTED = [f"{number:03}" for number in range(1, 301)], ["007", "133", "250"]


def save_invoices(path):
    sheet = openpyxl.Workbook().active
    for row in (["Invoices, March"], [], ["Invoice No", "Amount", "Notes"]):
        sheet.append(row)
    for id in IDS:
        sheet.append([int(id), 12.5, "Disputed" if id in DISPUTED else None])
        sheet.cell(sheet.max_row, 1).number_format = "000"
    sheet.parent.save(path)


def choose_calls(last_message):
    """Return the call for the first item in the view."""
    for id, values in re.findall(r'^- "(\d+)" (\{.*\})$', last_message, re.MULTILINE):
        if "Disputed" in values:
            return [(TOOL_NAME, {"skip": [{"id": id, "reason": "It is disputed."}]})]
        return [("pay", {"invoice": id})]
    return []


def test_a_killed_run_resumes_and_pays_each_row_once(model, tmp_path, cli):
    def prepare_reply():
        last_message = json.loads(model.requests[-1][2])["messages"][-1]["content"]
        if last_message.startswith("150 is paid.") and len(runs) == 1:
            runs[0].kill()
        reply.calls = choose_calls(last_message)
        reply.text = "" if reply.calls else "Done."
        model.queue_replies(*[reply] * bool(reply.calls))

    def run_example():
        command = [sys.executable, EXAMPLE, "m", "invoices.xlsx", "Invoice No"]
        env = {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.api_key}
        runs.append(subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE))
        return runs[-1].communicate()[0].decode().splitlines()

    save_invoices(tmp_path / "invoices.xlsx")
    runs, reply = [], model.ScriptedReply(on_request=prepare_reply)
    model.queue_replies(reply)
    assert (
        run_example() == [] and "finished" in cli("tasks", "show", "march", "--item", "150").stdout
    )
    assert run_example() == ["Done.", *(f"Skipped {id}: It is disputed." for id in DISPUTED)]
    assert runs[1].returncode == 1
    assert (tmp_path / "paid.txt").read_text().split() == [id for id in IDS if id not in DISPUTED]
    sizes = [len(content) for _, _, content in model.requests]
    assert max(sizes) < 1.1 * sizes[20]
