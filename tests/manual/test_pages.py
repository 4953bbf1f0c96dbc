"""Executes each page. A page that needs more than an empty directory has its own test."""

import json
import re
import tomllib
from pathlib import Path

import httpx
import openpyxl
import pytest

from atmem_sdk import Memory
from atmem_sdk.agent import Action
from atmem_sdk.state.transitions import TRANSITIONS
from atmem_sdk.state.update import MODEL_KEYS

from .blocks import PAGES, ROOT, parse_blocks

TEST_SOURCES = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
PAGES_WITHOUT_SETUP = [
    page for page in PAGES if any(parse_blocks(page)) and f'.follow("{page}"' not in TEST_SOURCES
]


@pytest.mark.parametrize("page", PAGES_WITHOUT_SETUP)
def test_page_runs_in_an_empty_directory(reader, page):
    reader.follow(page)


def load_state(db, name="march"):
    with Memory(db, create=False) as memory:
        return memory.task(name).state


def call_tool_for_rows(request):
    """Reply as a model that calls `pay_invoice` for the row in its prompt."""
    row = json.loads(request["text"].splitlines()[-1])
    arguments = json.dumps({"number": row["number"], "amount": row["amount"]})
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "pay_invoice", "arguments": arguments},
    }
    return 200, {}, json.dumps({"choices": [{"message": {"tool_calls": [call]}}]})


def test_readme(reader, endpoint):
    endpoint.answers = [call_tool_for_rows]
    reader.follow("README.md")
    assert load_state("tasks.db", "invoices").outcome == "all_finished"


def test_process(reader, endpoint):
    endpoint.answers = [call_tool_for_rows]
    reader.follow("process.md")
    assert Path("ledger.txt").read_text() == "007 12.50\n008 8.00\n"


def test_item_tools(reader, endpoint):
    endpoint.answers = [call_tool_for_rows]
    reader.follow("item-tools.md")
    assert list(reader.namespace["ledger"].values()) == ["12.50"] * 3


def test_files(reader, agents_db):
    sheet = openpyxl.Workbook().active
    for row in ["Number", "Amount"], ["007", "12.50"], ["008", "3.00"]:
        sheet.append(row)
    sheet.parent.save("invoices.xlsx")
    reader.follow("files.md")
    assert list(load_state(agents_db).items) == ["007", "008"]


def test_operations(reader, run_sql):
    with Memory("tasks.db") as memory:
        task = memory.task("march")
        task.add_many([{"n": f"{n:03}"} for n in range(7, 40)], id_field="n")
        task.claim(lease=0.001)  # Simulates a worker that crashed.
    reader.follow("operations.md", run_sql)
    paid = re.findall(r"paying {'n': '(\d+)'}", reader.output)
    assert sorted(map(int, paid)) == list(range(8, 40))
    assert load_state(f"postgresql://app@{reader.hosts['db']}/agents").complete
    assert '"atmem.call": "view"' in reader.output


def test_service(reader, agents_db):
    reader.terminal.run_script(f"atmem-sdk db upgrade --db {agents_db} --grant app")
    reader.follow("service.md")
    assert load_state("tasks.db").counts.finished == 3
    ready_url = f"http://{reader.hosts['atmem-sdk serve']}/health/ready"
    assert httpx.get(ready_url, headers={"Host": "tasks.example.com"}).is_success


def test_inspector(reader):
    reader.follow("inspector.md")
    url, token = re.search(r"(http\S+)#token=(\S+)", reader.output).groups()
    assert httpx.get(f"{url}v1/tasks", headers={"Authorization": f"Bearer {token}"}).is_success


def test_agents(reader, chromium, endpoint):
    reader.follow("agents.md")
    assert "reimburse" in endpoint.requests[0]["text"].lower()


def test_evaluation(reader, chromium, endpoint):
    reader.follow("evaluation.md")
    assert {request["body"]["model"] for request in endpoint.requests} > {"MODEL", "BASE"}


def test_datascope(reader):
    def check_screen(text):
        phone = reader.namespace["phone"]
        row = re.search(r"\[(\d+)\] row David Fischer", phone.observe().text)
        phone.act(Action("click", index=int(row[1])))
        assert phone.observe().text == text.strip()

    reader.follow("datascope.md", check_screen)


def test_protocol(reader, tmp_path):
    def check_update(text):
        task = memory.task("delta")
        task.update({"sources": ["inbox"], "add": [{"id": "inv-1", "values": {}}]})
        assert not task.observe(text).refusal and task.state.counts.finished == 1

    def check_view(text):
        task, ids = memory.task("view"), [f"inv-{n}" for n in range(1, 44)]
        rows = [("Acme", "12.50")] * 41 + [("Bolt", "8.00"), ("Cole", "30.00")]
        for id, (vendor, amount) in zip(ids, rows, strict=True):
            task.add({"vendor": vendor, "amount": amount}, id=id)
        task.update({"constraints": ["March only"], "sources": ["april.txt"], "lock": True})
        task.update({"finish": ids[:40], "phase": "execute", "start": ["inv-41"]})
        task = task.new_run()
        assert text.strip() in [task.view(budget=budget) for budget in range(150, 400)]

    def check_snapshot(text):
        task = memory.task("snapshot")
        task.view(dialect="snapshot")
        assert not task.observe(text, dialect="snapshot").refusal
        assert task.state.items["inv-1"].status == "finished"

    with Memory(":memory:") as memory:
        reader.follow("protocol.md", check_update, check_view, check_snapshot)
    keys = re.findall(r"^\| `(\w+)` \|", PAGES["protocol.md"].read_text(), re.MULTILINE)
    assert tuple(keys) == MODEL_KEYS


def test_concepts(reader):
    def check_transition_diagram(diagram):
        edges = re.findall(r"(\w+) --> (\w+): (?!the )(.*)", diagram)
        documented = {
            (start, event, end) for start, end, events in edges for event in events.split(", ")
        }
        actual = {(start, *edge) for start, row in TRANSITIONS.items() for edge in row.items()}
        assert documented == {(start, event, end) for start, event, end in actual if start != end}

    reader.follow("concepts.md", check_transition_diagram)


def test_architecture(reader):
    def check_layer_order(text):
        linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
        packages, sdk = (contract["layers"] for contract in linter["contracts"][:2])
        layers = enumerate(reversed(packages + sdk))
        layer_indexes = {
            name: index
            for index, layer in layers
            for name in layer.replace("atmem_", "").split(" | ")
        }
        documented_indexes = [layer_indexes[name] for name in re.findall(r"\w+", text)]
        assert documented_indexes == sorted(documented_indexes)

    def check_diagram_names(text):
        source = (ROOT / "src/atmem_sdk/runtime/turn_driver.py").read_text()
        source += (ROOT / "src/atmem_sdk/task.py").read_text()
        names = re.findall(r'\["(?:Task\.)?(\w+)"\]', text)
        assert len(names) == 5 and all(f"{name}(" in source for name in names)

    reader.follow("architecture.md", check_layer_order, check_diagram_names)
