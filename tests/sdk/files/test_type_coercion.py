from datetime import date, datetime
from decimal import Decimal
from enum import IntEnum
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field


class Rank(IntEnum):
    LOW = 1
    HIGH = 2


class Invoice(BaseModel):
    number: str
    amount: Decimal
    due_on: date
    sent: datetime | None
    pages: int = 1
    rate: float = 0.0
    paid: bool = False
    rank: Rank = Rank.LOW
    tags: list[str] = []


class Ticket(BaseModel):
    name: str
    token: UUID = Field(default_factory=uuid4)


INVOICES_CSV = """Number;Amount;Due on;Sent;Pages;Rate;Paid;Rank;Tags
007;12.50;2024-03-01;2024-02-01;03;0.50;TRUE;2;["a"]
008;3;2024-03-02;;;;;;
"""
INVOICES = [
    Invoice(
        number="007",
        amount="12.50",
        due_on="2024-03-01",
        sent="2024-02-01T00:00",
        pages=3,
        rate=0.5,
        paid=True,
        rank=2,
        tags=["a"],
    ),
    Invoice(number="008", amount=3, due_on="2024-03-02", sent=None),
]


@pytest.mark.parametrize("id_field", [None, "number"])
@pytest.mark.parametrize("types", [(Invoice, None), (None, Invoice)])
def test_cells_are_coerced_by_the_model_or_the_stored_schema(importer, types, id_field):
    task = importer.memory.task("t", item_type=Invoice)
    assert [
        importer.import_content(INVOICES_CSV, item_type=item_type_option, id_field=id_field).added
        for item_type_option in types
    ] == [2, 0]
    actual = [item.values for item in task.state.items.values()]
    assert (actual, str(actual[0].amount)) == (INVOICES, "12.50")


@pytest.mark.parametrize("id_field", [None, "name"])
def test_default_factory_does_not_make_a_row_new(importer, id_field):
    results = [
        importer.import_content("name\nAnn\n", item_type=Ticket, id_field=id_field)
        for _ in range(2)
    ]
    assert [result.added for result in results] == [1, 0]
    assert isinstance(results[0].task.claim().values, Ticket)


@pytest.mark.parametrize("item_type", [None, Invoice])
@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "field"),
    [
        (";3;", ";3,5;", "amount"),
        ("2024-03-02", "02/03/2024", "due_on"),
        (";;;;;;", ";;x;;;;", "pages"),
    ],
)
def test_invalid_cell_error_names_its_row_and_field(
    importer, item_type, valid_text, invalid_text, field
):
    if item_type is None:
        importer.memory.task("t", item_type=Invoice)
    message = importer.import_expecting_refusal(
        INVOICES_CSV.replace(valid_text, invalid_text), item_type=item_type
    )
    assert ("Row 3 " in message, f'"{field}"' in message) == (True, True)


def test_refused_file_does_not_set_the_item_type(importer):
    importer.memory.task("t")
    importer.import_expecting_refusal("other\nx\n", item_type=Ticket)
    assert importer.memory.task("t").state.schema.fields == ()


def test_locked_fields_are_enforced(importer):
    task = importer.memory.task("t")
    task.update({"fields": ["name", "unit_price"], "lock": True})
    extra_column_csv = "NAME,Unit price,note\nAnn,1,x\n"
    assert 'Row 2 has the unknown fields ["note"]' in importer.import_expecting_refusal(
        extra_column_csv
    )
    assert 'Row 2 lacks ["unit_price"]' in importer.import_expecting_refusal("name\nAnn\n")
    importer.import_content(extra_column_csv, ignore=["note"], id_field="unit price")
    assert task.state.items["1"].values == {"name": "Ann", "unit_price": "1"}
