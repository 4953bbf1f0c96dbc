"""Import of tasks from CSV, xlsx, JSON and JSON Lines files, and export to CSV or a log."""

from atmem_sdk.files.exporter import export_csv, write_export
from atmem_sdk.files.importer import ImportResult, import_file

__all__ = ["ImportResult", "export_csv", "import_file", "write_export"]
