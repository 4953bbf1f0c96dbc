import io
import re
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.utils.datetime import MAC_EPOCH

from atmem_sdk.files import limits


def build_workbook(*rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


def write_xlsx(fill_sheet):
    with xlsxwriter.Workbook(buffer := io.BytesIO()) as workbook:
        fill_sheet(workbook.add_worksheet(), workbook)
    return buffer.getvalue()


def replace_part(data, name, transform):
    with zipfile.ZipFile(io.BytesIO(data)) as source:
        parts = {part: source.read(part) for part in source.namelist()}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as destination:
        for part, content in (parts | {name: transform(parts[name])}).items():
            destination.writestr(part, content)
    return buffer.getvalue()


CELL_FORMAT_CASES = [
    ("007", "@", "007"),
    (7, "000", "007"),
    (1234, "000", "1234"),
    (-7, "000", "-007"),
    (12345, "000\\-00\\-0000", "000-01-2345"),
    (7, '"INV-"0000', "INV-0007"),
    (12.0, "General", "12"),
    (4006381333931, "General", "4006381333931"),
    (0.1 + 0.2, "General", "0.3"),
    (0.00000012, "General", "0.00000012"),
    (12.5, "General", "12.5"),
    (12.5, "0.00", "12.50"),
    (12.345, "0.00", "12.345"),
    (-1200, "#,##0.00;[Red](#,##0.00)", "-1200.00"),
    (12.5, "#,##0.00\\ [$€-407]", "12.50"),
    (12.5, '_("$"* #,##0.00_)', "12.50"),
    (0.07, "0%", "7%"),
    (0.155, "0.00%", "15.50%"),
    (True, "General", "TRUE"),
    ("#N/A", "General", "#N/A"),
    (date(2024, 3, 1), "dd/mm/yyyy", "2024-03-01"),
    (datetime(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
    (datetime(2024, 3, 1, 14, 30), "m/d/yy h:mm", "2024-03-01 14:30:00"),
    (time(9, 5), "h:mm", "09:05:00"),
    (timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
    (None, "0.00", ""),
]


@pytest.mark.parametrize("use_1904_epoch", [False, True])
def test_cells_are_imported_as_their_displayed_text(importer, use_1904_epoch):
    workbook = build_workbook(
        ["n", "cell"], *([n, value] for n, (value, _, _) in enumerate(CELL_FORMAT_CASES))
    )
    workbook.epoch = MAC_EPOCH if use_1904_epoch else workbook.epoch
    for row, (_, code, _) in enumerate(CELL_FORMAT_CASES, 2):
        workbook.active.cell(row, 2).number_format = code
    assert [row["cell"] for row in importer.import_rows(workbook)] == [
        text for _, _, text in CELL_FORMAT_CASES
    ]


def test_a_table_is_found_wherever_it_starts_and_rows_keep_their_numbers(importer):
    rows = [[], [None, "Invoices"], [], [None, " ID", None, "Name"], [None, 1, None, "a"], []]
    assert importer.import_rows(build_workbook(*rows), id_field="id") == [{"ID": "1", "Name": "a"}]
    assert importer.import_rows(build_workbook(*rows)) == [{"ID": "1", "Name": "a"}]
    assert '"1" in row 5, row 7' in importer.import_expecting_refusal(
        build_workbook(*rows, [None, "1"]), id_field="id"
    )


def test_the_same_table_as_csv_adds_nothing(importer):
    importer.import_content(build_workbook(["n", "day"], [7, date(2024, 3, 1)]))
    assert importer.import_content("DAY;N\n2024-03-01;7\n").added == 0


def test_one_of_several_sheets_must_be_chosen(importer):
    workbook = build_workbook(["a"], ["x"])
    workbook.create_sheet("Empty", 0)
    assert importer.import_rows(workbook) == [{"a": "x"}]
    april = workbook.create_sheet("April")
    april["A1"], april["A2"] = "b", "y"
    assert '["Sheet","April"]. Choose one with `sheet`' in importer.import_expecting_refusal(
        workbook
    )
    assert 'no sheet "May"' in importer.import_expecting_refusal(workbook, sheet="May")
    assert importer.import_rows(workbook, sheet="april") == [{"b": "y"}]
    april.sheet_state, workbook["Sheet"].row_dimensions[2].hidden = "hidden", True
    assert importer.import_content(workbook).notes == [
        'Skipped the hidden sheets ["April"].',
        "Included 1 hidden row.",
    ]


def test_a_formula_gives_its_saved_value_or_is_refused(importer):
    def write_formula_sheet(*result):
        def fill_sheet(sheet, _):
            sheet.write_row(0, 0, ["a", "b"])
            sheet.write(1, 0, 2)
            sheet.write_formula(1, 1, "=A2*2", None, *result)

        return write_xlsx(fill_sheet)

    assert importer.import_rows(write_formula_sheet(4)) == [{"a": "2", "b": "4"}]
    empty = replace_part(
        write_formula_sheet("@"), "xl/worksheets/sheet1.xml", lambda xml: xml.replace(b"@", b"")
    )
    assert importer.import_rows(empty) == [{"a": "2", "b": ""}]
    for uncalculated in (
        write_formula_sheet(),
        build_workbook(["a", "b"], [2, "=A2*2"]),
        build_workbook(["a"], [None, "=1"]),
    ):
        assert "formula in row 2, column B has no saved value" in importer.import_expecting_refusal(
            uncalculated
        )


def test_vertically_merged_cell_is_copied_to_each_row(importer):
    workbook = build_workbook(["vendor", "sum"], ["Acme", 1], [None, 2], [])
    workbook.active.merge_cells("A2:A4")
    assert importer.import_rows(workbook) == [
        {"vendor": "Acme", "sum": "1"},
        {"vendor": "Acme", "sum": "2"},
    ]


@pytest.mark.parametrize(
    "transform",
    [
        lambda xml: re.sub(rb' r="\w+"', b"", xml),
        lambda xml: re.sub(rb"<(/?)(?=\w)", rb"<\1x:", xml).replace(b"xmlns=", b"xmlns:x="),
        lambda xml: xml.replace(b'ref="A1:B2"', b'ref="A1:XFD1048576"'),
    ],
    ids=["no references", "prefixes", "a wrong dimension"],
)
def test_xml_variants_import_the_same_rows(importer, transform):
    def fill_sheet(sheet, workbook):
        sheet.write_row(0, 0, ["a", "b"])
        sheet.write_row(1, 0, ["x", 7], workbook.add_format({"num_format": "000"}))

    data = replace_part(write_xlsx(fill_sheet), "xl/worksheets/sheet1.xml", transform)
    assert importer.import_rows(data) == [{"a": "x", "b": "007"}]


def test_workbook_that_would_exhaust_memory_is_refused(importer, monkeypatch):
    sparse_workbook = build_workbook(["a"], ["x"])
    sparse_workbook.active["XFD1048576"] = 1
    assert "extend to XFD1048576" in importer.import_expecting_refusal(sparse_workbook)
    data = write_xlsx(lambda sheet, _: sheet.write_column(0, 0, ["x" * 30_000] * 100))
    zip_bomb = replace_part(data, "xl/sharedStrings.xml", lambda xml: xml + b" " * 2**24)
    assert "uncompressed bytes" in importer.import_expecting_refusal(zip_bomb)
    monkeypatch.setattr(limits, "MAX_UNCOMPRESSED_BYTES", 1_000_000)
    assert "bytes of text" in importer.import_expecting_refusal(data)


def test_corrupt_workbook_is_refused(importer):
    data = write_xlsx(lambda sheet, _: sheet.write_column(0, 0, ["a", "x"]))
    parts = ["xl/workbook.xml", "xl/worksheets/sheet1.xml", "xl/styles.xml"]
    truncated_files = [replace_part(data, part, lambda xml: xml[:-40]) for part in parts]
    for corrupt_data in (data[:-99], b"a,b\n1,2\n", *truncated_files):
        assert "Save it again" in importer.import_expecting_refusal(corrupt_data, ".xlsx")


@settings(max_examples=30)
@given(st.lists(st.text().map(str.strip) | st.integers(-(10**14), 10**14), min_size=1, max_size=6))
def test_any_text_or_integer_round_trips(importer, cells):
    def fill_sheet(sheet, _):
        sheet.write_row(0, 0, ["n", "cell"])
        for row, cell in enumerate(cells, 1):
            sheet.write(row, 0, row)
            (sheet.write_string if isinstance(cell, str) else sheet.write_number)(row, 1, cell)

    assert [row["cell"] for row in importer.import_rows(write_xlsx(fill_sheet))] == list(
        map(str, cells)
    )
