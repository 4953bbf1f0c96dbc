"""The input of one run: a seeded list of invoices, its prompt, and the model's address."""

import csv
import io
import random
from pathlib import Path

import msgspec

_PROMPT_PATH = Path(__file__).parent / "prompt.md"
_VENDOR_NAMES = ("Alder", "Birch", "Cedar", "Delta", "Harbor", "Juniper", "Orion", "Summit")
_VENDOR_TRADES = ("Catering", "Electric", "Freight", "Paper", "Software", "Tools")


class Invoice(msgspec.Struct, frozen=True):
    number: str
    vendor: str
    amount: str


class Job(msgspec.Struct, frozen=True):
    """The argument of a condition. It is the same after each restart.

    Attributes:
        invoices: The invoices to pay.
        base_url: The OpenAI-compatible URL that the condition must use for every model call.
        model: The model's name at `base_url`.
    """

    invoices: list[Invoice]
    base_url: str
    model: str

    def format_csv(self) -> str:
        """Return the invoices as CSV, with the columns `number`, `vendor` and `amount`."""
        output = io.StringIO()
        rows = [Invoice.__struct_fields__, *map(msgspec.structs.astuple, self.invoices)]
        csv.writer(output, lineterminator="\n").writerows(rows)
        return output.getvalue()

    def build_prompt(self, *, with_table: bool = True) -> str:
        """Return the user's request, by default followed by the complete list."""
        template = _PROMPT_PATH.read_text("utf-8")
        table = self.format_csv() if with_table else ""
        return template.format(row_count=len(self.invoices), table=table).strip()


def generate_invoices(row_count: int, seed: int) -> list[Invoice]:
    """Return `row_count` invoices with distinct, unordered numbers, determined by `seed`."""
    rng = random.Random(seed)
    return [
        Invoice(
            number=f"INV-{number}",
            vendor=f"{rng.choice(_VENDOR_NAMES)} {rng.choice(_VENDOR_TRADES)}",
            amount=f"{rng.randrange(10, 1000)}.{rng.randrange(100):02}",
        )
        for number in rng.sample(range(1000, 10_000 + row_count), row_count)
    ]
