"""Scores a run from its ledger alone, regardless of what the agent reported."""

from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation

import msgspec

from benchmarks.invoices.job import Invoice
from benchmarks.invoices.ledger import Payment


class Score(msgspec.Struct):
    """Each listed invoice is in exactly one of the first four counts.

    Attributes:
        paid_once: Invoices with one payment, of the right amount.
        paid_twice: Invoices with two or more payments, of any amount.
        missed: Invoices with no payment.
        wrong_amount: Invoices with one payment, of another amount.
        unlisted: Payments whose number is not on the list.
    """

    paid_once: int = 0
    paid_twice: int = 0
    missed: int = 0
    wrong_amount: int = 0
    unlisted: int = 0


def score_payments(invoices: Iterable[Invoice], payments: Iterable[Payment]) -> Score:
    """Compare `payments` with `invoices`. Amounts are decimals, so 12.5 equals 12.50."""
    amounts_by_number: defaultdict[str, list[str]] = defaultdict(list)
    for payment in payments:
        amounts_by_number[payment.number].append(payment.amount)
    score = Score()
    for invoice in invoices:
        match amounts_by_number.pop(invoice.number, []):
            case []:
                score.missed += 1
            case [amount] if _is_same_amount(amount, invoice.amount):
                score.paid_once += 1
            case [_]:
                score.wrong_amount += 1
            case _:
                score.paid_twice += 1
    score.unlisted = sum(map(len, amounts_by_number.values()))
    return score


def _is_same_amount(actual: str, expected: str) -> bool:
    try:
        return Decimal(actual) == Decimal(expected)
    except InvalidOperation:
        return False
