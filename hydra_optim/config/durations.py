"""Lengths of training, as people write them: `500`, `5ep`, `10%` or `0.1`."""

import re
from decimal import Decimal
from typing import Any

from hydra_optim.config.checks import Invalid

Duration = int | float | str

_FORM = re.compile(
    r"(?P<amount>(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*"
    r"(?:(?P<epochs>ep|epochs?)|(?P<percent>%)|(?P<updates>steps?|updates?))?"
)


def split(value: Duration) -> tuple[Decimal, str]:
    """The amount, and its unit: `updates`, `epochs` or `runs`."""
    found = _FORM.fullmatch(str(value).strip().lower())
    if not found:
        raise Invalid("is not a duration. Write updates (500), epochs (5ep) or a share of the run (10%).")
    amount = Decimal(found["amount"])
    if found["epochs"]:
        return amount, "epochs"
    if found["percent"]:
        return amount / 100, "runs"
    if not found["updates"]:
        if 0 < amount < 1:
            return amount, "runs"
        if amount == 1 and not found["amount"].isdecimal():
            raise Invalid("is ambiguous. Write 1 for one update, 1ep for an epoch or 100% for the whole run.")
    if amount != int(amount):
        raise Invalid(f"is not a whole number of updates. For epochs, write {amount}ep.")
    return amount, "updates"


def duration(value: Any) -> Any:
    """The check of a key that is a duration. It keeps the value as the user wrote it."""
    split(value)
    return value
