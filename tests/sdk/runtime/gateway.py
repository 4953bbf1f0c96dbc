"""A payment service that records its effects and fails on request."""

import time

from atmem_sdk.state import AttemptStart, Update


class Gateway:
    """Each call of `pay` first raises the next of `errors`, if one is left."""

    def __init__(self, *errors):
        self.errors, self.paid_ids = list(errors), []

    def pay(self, number: str, amount: str = "12.50") -> str:
        """Pay one invoice."""
        if self.errors:
            raise self.errors.pop(0)
        self.paid_ids.append(number)
        return f"paid {amount}"

    def pay_item(self, item):
        return self.pay(item.id)

    def is_paid(self, item):
        return item.id in self.paid_ids


def abandon_attempt(task, id, tool=None, kind="call"):
    """Leave the attempt of a process that died, with a lease that has ended."""
    task.new_run().update(Update(begin=[AttemptStart(id, 1e-6, kind, tool)]))
    time.sleep(0.005)


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.005)
