import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atmem_sdk import Refused
from atmem_sdk.files import import_file, limits

BASE_CSV = "id,name,sum\n007,Müller,12.50\n8,José,-3\n"
EXPECTED_ROWS = [
    {"id": "007", "name": "Müller", "sum": "12.50"},
    {"id": "8", "name": "José", "sum": "-3"},
]
SEMICOLON_CSV = BASE_CSV.replace(",", ";")
CSV_VARIANTS = {
    "clean": BASE_CSV,
    "semicolons": SEMICOLON_CSV,
    "tabs": BASE_CSV.replace(",", "\t"),
    "pipes": BASE_CSV.replace(",", "|"),
    "sep line": "sep=^\r\n" + BASE_CSV.replace(",", "^"),
    "CR LF": BASE_CSV.replace("\n", "\r\n"),
    "CR": BASE_CSV.replace("\n", "\r"),
    "no last line end": BASE_CSV.strip(),
    "spaces": BASE_CSV.replace(",", " , "),
    "empty rows": "\n,,\n" + BASE_CSV.replace("\n", "\n  \n,,\n"),
    "empty columns": "".join(f",{line.replace(',', ',,')},,\n" for line in BASE_CSV.splitlines()),
    "a comma after each row": "id,name,sum\n007,Müller,12.50,\n8,José,-3,\n",
    "title": "Invoices\n" + BASE_CSV,
    "padded title": "Invoices;;\n;;\n" + SEMICOLON_CSV,
    "title with a comma": "Invoices, March\n\n" + BASE_CSV,
    "titles with another delimiter": "Acme, Inc\nMarch, 2024\n" + SEMICOLON_CSV,
    "export details": "Exported,2024-03-01\nBy,Ann\n\n" + BASE_CSV,
    **{
        encoding: BASE_CSV.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
}


@pytest.mark.parametrize("id_field", [None, " ID"])
@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_import_the_same_rows(importer, variant, id_field):
    assert importer.import_rows(CSV_VARIANTS[variant], id_field=id_field) == EXPECTED_ROWS


@pytest.mark.parametrize(
    "word", ["£12.50", "Peña", "Müller", "José", "it’s", "12,50 €", "Café", "€"]
)
def test_short_cp1252_file_is_decoded(importer, word):
    result = importer.import_content(f"id;name\r\n1;{word}\r\n".encode("cp1252"), id_field="id")
    assert result.task.state.items["1"].values["name"] == word
    assert "Read as cp1252" in result.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_encoding_detection_reads_the_whole_file(importer, encoding):
    text = "name\n" + f"{'a' * 1000}\n" * 300 + "Müller\n"
    assert importer.import_rows(text.encode(encoding))[-1] == {"name": "Müller"}


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("cp1251", "Иванов Пётр Сергеевич"),
        ("cp932", "株式会社さくら 鈴木 太郎"),
        ("cp1253", "Νίκος Παπαδόπουλος Αθήνα"),
    ],
)
def test_non_latin_code_page_is_detected(importer, encoding, name):
    text = f"no;name\n0;{name}\n" + "".join(f"{n + 1};North Road Stores\n" for n in range(300))
    assert importer.import_rows(text.encode(encoding))[0]["name"] == name


@pytest.mark.parametrize("ascii_row_count", [0, 300])
@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1250", "Dvořák"), ("cp1250", "Wałęsa"), ("cp1254", "Yılmaz"), ("cp1257", "Kalniņš")],
)
def test_ambiguous_code_page_is_refused(importer, encoding, name, ascii_row_count):
    text = f"no;name\n0;{name}\n" + "".join(
        f"{n + 1};North Road Stores\n" for n in range(ascii_row_count)
    )
    message = importer.import_expecting_refusal(text.encode(encoding))
    assert "Line 2 could have" in message
    assert f"{name}\" with encoding='{encoding}'" in message


def test_encoding_option_overrides_detection(importer):
    data = "name\nИван\n".encode("cp1251")
    assert importer.import_rows(data, encoding="cp1251") == [{"name": "Иван"}]
    assert "Line 2 is not utf-8" in importer.import_expecting_refusal(data, encoding="utf-8")
    assert "no encoding" in importer.import_expecting_refusal(data, encoding="rot13")


def test_decimal_comma_is_not_detected_as_the_delimiter(importer):
    assert importer.import_rows("id;sum\n1;12,50\n2;3,00\n")[0] == {"id": "1", "sum": "12,50"}


def test_skipped_title_rows_are_reported(importer):
    assert importer.import_content(CSV_VARIANTS["export details"]).notes == [
        'The header is row 4, ["id","name","sum"]. Skipped 2 rows above it.'
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "no rows"),
        ("id,name\n", "no rows"),
        ("id,name\n1,a\n2\n", "Row 3 has 1 cell and the header, row 1, has 2"),
        ("id,name\n1,a\n2,Doe, Jo\n", "Row 3 has 3 cells"),
        ("id,name,note\n1,a,\n2,Doe, Jo,\n3,c,\n", "Row 3 has 4 cells"),
        ("name\nAnn\nBob\nDoe, Jo\n", "Row 4 has 2 cells"),
        ('id,name\n1,"a\nb"\n2\n', "Row 3 (line 4)"),
        ('id,name\n1,a\n2,"b\n3,c\n', "row 3 opens a quote"),
        ('id,name\n1,"a\n2,"b"\n', "row 2 opens a quote"),
        ("id,Name,name \n1,a,b\n", 'Columns B and C of the header, row 1, are both named "name"'),
        ("id,,sum\n1,,2\n2,b,3\n", 'Column B has "b" in row 3 and no name'),
        (",name\n0,a\n1,b\n2,c\n", "looks like a value"),
        ("007,Ann\n008,Bob\n", '"007" looks like a value'),
        ("ann@example.com\nbob@example.com\n", "looks like a value"),
        ("Guests\n\nname\nAnn\n", "could be a title or the header"),
        ("id,name\n1,a\nid,name\n2,b\n", "header is repeated in row 3"),
        ("id,sum,mass\n,$,kg\n1,2,3\n", "Row 2 contains only units"),
        ("a,b;c\nd,e;f\n", "`delimiter`"),
        (BASE_CSV + "Total,,9.50\n", "last_row=3, or import it with last_row=4"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "`encoding`"),
        (b"\xd0\xcf\x11\xe0" + bytes(99), "xls file or has a password"),
    ],
)
def test_invalid_or_ambiguous_csv_is_refused_with_its_location(importer, text, expected_message):
    assert expected_message in importer.import_expecting_refusal(text)


def test_options_resolve_each_ambiguity(importer):
    assert importer.import_rows("Guests\n\nname\nAnn\n", header_row=3) == [{"name": "Ann"}]
    assert importer.import_rows("Guests\nname\nAnn\n", id_field="name") == [{"name": "Ann"}]
    assert importer.import_rows("a,b;c\nd,e;f\n", delimiter=";") == [{"a,b": "d,e", "c": "f"}]
    assert importer.import_rows(BASE_CSV + "Total,,9.50\n", last_row=3) == EXPECTED_ROWS
    assert len(importer.import_rows(BASE_CSV + "Total,,9.50\n", last_row=4)) == 3
    assert importer.import_rows("name,2023,2024\na,1,2\n") == [
        {"name": "a", "2023": "1", "2024": "2"}
    ]
    assert importer.import_rows(BASE_CSV, ignore=["SUM", "id"]) == [
        {"name": "Müller"},
        {"name": "José"},
    ]


def test_duplicate_ids_are_refused_with_spreadsheet_row_numbers(importer):
    text = "Invoices\n\nid,name\n007,a\n7,b\n\n007,a\n7,d\n"
    assert '"007" in row 4, row 7; "7" in row 5, row 8.' in importer.import_expecting_refusal(
        text, id_field="id"
    )


def test_a_missing_id_names_its_row_or_the_columns(importer):
    assert '"id" is empty in row 3' in importer.import_expecting_refusal(
        "id,n\n1,a\n,b\n", id_field="id"
    )
    assert "has rounded" in importer.import_expecting_refusal("id\n4.00638E+12\n", id_field="id")
    assert 'Use one of ["id","name","sum"]' in importer.import_expecting_refusal(
        BASE_CSV, id_field="number"
    )


@pytest.mark.parametrize(("limit", "unit"), [("MAX_FILE_BYTES", "bytes"), ("MAX_CELLS", "cells")])
def test_file_that_exceeds_a_limit_is_refused(importer, monkeypatch, limit, unit):
    monkeypatch.setattr(limits, limit, 8)
    assert f"more than 8 {unit}" in importer.import_expecting_refusal(BASE_CSV)


def test_a_long_cell_is_kept_up_to_the_size_of_an_item(importer):
    assert importer.import_rows(f"a\n{'x' * 200_000}\n") == [{"a": "x" * 200_000}]
    assert "row 2 has over 4,194,304" in importer.import_expecting_refusal(
        f"a\n{'x' * 5_000_000}\n"
    )


def test_a_file_that_cannot_be_opened_is_named(importer, tmp_path):
    with pytest.raises(Refused, match="Cannot read .*gone.csv: No such file"):
        import_file(importer.memory, tmp_path / "gone.csv", task="t")


CELL = st.text(st.sampled_from(list(",;\t|\"'\r\n é日07=")) | st.characters(categories=["L", "P"]))


@settings(max_examples=150)
@given(
    st.lists(st.tuples(CELL.map(str.strip), CELL.map(str.strip)), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_table_round_trips(importer, cells, delimiter, encoding):
    rows = [{"id": f"{n:03}", "a": a, "b": b} for n, (a, b) in enumerate(cells)]
    writer = csv.DictWriter(text := io.StringIO(), ["id", "a", "b"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    assert importer.import_rows(text.getvalue().encode(encoding)) == rows


@settings(max_examples=400)
@given(st.text('ab1,;"\n\r {}[]:\0', max_size=30), st.sampled_from([".csv", ".json", ".jsonl"]))
def test_any_text_is_imported_or_refused(importer, text, suffix):
    task_count = len(importer.memory.tasks())
    try:
        was_created = bool(importer.import_rows(text, suffix))
    except Refused:
        was_created = False
    assert len(importer.memory.tasks()) == task_count + was_created
