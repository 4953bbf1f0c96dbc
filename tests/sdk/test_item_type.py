import datetime
import subprocess
import sys
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, SecretStr, create_model

from atmem_sdk import Memory, Refused


class Invoice(BaseModel, strict=True):
    number: str = Field(alias="Number")
    amount: Decimal
    due: datetime.date | None = None


INVOICE = Invoice(Number="007", amount=Decimal("12.50"), due=datetime.date(2026, 3, 1))


@pytest.fixture
def task(memory):
    task = memory.task("march", item_type=Invoice)
    task.add_many([INVOICE], id_field="number")
    return task


def test_values_come_back_as_the_type(db, task):
    with Memory(db) as other:
        assert repr(other.task("march", item_type=Invoice).claim().values) == repr(INVOICE)
        assert other.task("march").state.items["007"].values == {
            "number": "007",
            "amount": "12.50",
            "due": "2026-03-01",
        }


def test_a_model_s_values_are_validated(task, block):
    def add(**values):
        return task.observe(block(add=[{"id": "new", "values": values}])).refusal

    assert '"amount"' in add(number="1", amount="lots")
    assert '"colour": Extra inputs' in add(number="1", amount="1", colour="red")
    assert '"number": Field required' in add(amount="1").replace("Number", "number")
    assert 'same values as item "007"' in add(number="007", amount="12.50", due="2026-03-01")
    assert add(number="1", amount="1.10") is None
    assert "due" in task.observe(block(amend=[{"id": "new", "values": {"due": "soon"}}])).refusal
    task.observe(block(amend=[{"id": "new", "values": {"due": "2026-04-01"}}]))
    assert task.state.items["new"].values.due == datetime.date(2026, 4, 1)


@pytest.mark.parametrize("bad", [{"amount": "lots"}, {"due": "soon"}, {"number": 5}, {"x": 1}])
def test_a_handle_without_the_type_cannot_store_what_the_type_could_not_read(memory, task, bad):
    untyped, good = memory.task("march"), {"number": "1", "amount": "2.50", "due": None}
    with pytest.raises(Refused, match=next(iter(bad))):
        untyped.add(good | bad, id="1")
    untyped.add(good, id="1")
    assert task.state.items["1"].values.amount == Decimal("2.50")


def test_an_incompatible_type_is_refused_and_a_renamed_one_is_not(memory, task):
    fields = {"number": (str, ...), "due": (datetime.date | None, None)}
    with pytest.raises(Refused, match='not a valid Invoice: "amount"'):
        memory.task("march", item_type=create_model("Invoice", amount=(int, ...), **fields))
    with pytest.raises(Refused, match='another item_type.*"amount"'):
        memory.task("march", item_type=create_model("Invoice", amount=(float, ...), **fields))
    renamed = create_model("Bill", __doc__="New words.", amount=(Decimal, ...), **fields)
    assert memory.task("march", item_type=renamed).claim().values.amount == INVOICE.amount


def test_an_untyped_task_takes_a_type_only_if_its_items_fit(memory):
    task = memory.task("plain")
    task.add({"number": "1", "amount": "lots"}, id="1")
    with pytest.raises(Refused, match='Item "1" is not a valid Invoice'):
        memory.task("plain", item_type=Invoice)
    task.amend("1", {"amount": "2"})
    assert memory.task("plain", item_type=Invoice).claim().values.amount == 2


@pytest.mark.parametrize(("kind", "value"), [(SecretStr, "hunter2"), (float, float("nan"))])
def test_a_value_that_its_own_json_loses_is_refused(memory, kind, value):
    task = memory.task("lossy", item_type=create_model("Lossy", value=(kind, ...)))
    with pytest.raises(Refused, match="not a valid Lossy") as refusal:
        task.add({"value": value}, id="1")
    assert "hunter2" not in str(refusal.value)


def test_a_fork_from_before_the_type_is_typed_too(task):
    fork = task.fork("again", version=0)
    fork.add(INVOICE, id="1")
    assert fork.claim().values == INVOICE


def test_a_type_checker_knows_the_values(tmp_path):
    (tmp_path / "user.py").write_text("""
from typing import Any, assert_type
from pydantic import BaseModel
from atmem_sdk import AsyncMemory, Memory, ObserveResult

class Invoice(BaseModel):
    amount: int

task = Memory("x").task("t", item_type=Invoice)
if item := task.claim():
    assert_type(item.values, Invoice)
assert_type(task.fork("f").state.items["a"].values, Invoice)
assert_type(Memory("x").task("t").in_doubt()[0].values, dict[str, Any])

async def work() -> None:
    task = await AsyncMemory("x").task("t", item_type=Invoice)
    assert_type((await task.state()).items["a"].values, Invoice)
    assert_type(await task.observe(""), ObserveResult)
    await task.finish(7)  # type: ignore[arg-type]
""")
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout
