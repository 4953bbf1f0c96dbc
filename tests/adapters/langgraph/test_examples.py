"""The examples run as they are written."""

import runpy
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(
    ("name", "last_line"),
    [
        ("langgraph_agent.py", "done: ['inv-1', 'inv-2']"),
        ("langgraph_workers.py", "100 payments of 100 invoices"),
    ],
)
def test_an_example_pays_each_invoice_once(name, last_line, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(str(EXAMPLES_DIRECTORY / name), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1] == last_line
