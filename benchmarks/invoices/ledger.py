"""The payment tool and its verifier. The ledger accepts any payment, including a duplicate.

Environment variables configure both, so that any process can import them by name:

- `INVOICES_LEDGER_PATH`: the JSON Lines file that has one line for each payment.
- `INVOICES_CRASH_AT`: comma-separated payment counts. When the ledger reaches one of them, the
  process receives SIGKILL after the write and before `pay_invoice` returns.
"""

import fcntl
import os
import signal
import time
from pathlib import Path
from typing import Any

import msgspec

LEDGER_PATH_VARIABLE = "INVOICES_LEDGER_PATH"
CRASH_AT_VARIABLE = "INVOICES_CRASH_AT"
# Payments are serialized and take this long, so a framework has time to checkpoint the previous
# one. A crash then leaves exactly one payment unrecorded, unless the framework records late.
PAYMENT_LATENCY_SECONDS = 0.1


class Payment(msgspec.Struct, frozen=True):
    number: str
    amount: str


def pay_invoice(number: str, amount: str) -> str:
    """Pay one invoice."""
    path = Path(os.environ[LEDGER_PATH_VARIABLE])
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        time.sleep(PAYMENT_LATENCY_SECONDS)
        file.write(msgspec.json.encode(Payment(str(number), str(amount))) + b"\n")
        file.flush()
        os.fsync(file.fileno())
        if str(len(read_payments(path))) in os.environ.get(CRASH_AT_VARIABLE, "").split(","):
            os.kill(os.getpid(), signal.SIGKILL)
    return f"Paid {amount} for {number}."


def is_paid(item: Any) -> bool:
    """Return whether the ledger has a payment for the invoice number `item.id`."""
    payments = read_payments(Path(os.environ[LEDGER_PATH_VARIABLE]))
    return any(payment.number == item.id for payment in payments)


def read_payments(path: Path) -> list[Payment]:
    """Return the payments in the ledger at `path`. A missing file has none."""
    return msgspec.json.Decoder(Payment).decode_lines(path.read_bytes()) if path.exists() else []
