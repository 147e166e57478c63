"""Review budgets as people write them."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.tables import parse_number

Unit = Literal["reviews", "tokens", "dollars", "cost units"]

_UNITS: dict[str, Unit] = {
    "review": "reviews",
    "token": "tokens",
    "dollar": "dollars",
    "usd": "dollars",
    "cost unit": "cost units",
}
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
_FORM = re.compile(rf"(\$?)\s*([\d.,_ ]+(?:e[+-]?\d+)?)\s*([kmb]?)\s*(%|\$|{'|'.join(_UNITS)}|)s?")


@dataclass(frozen=True)
class Budget:
    amount: float
    unit: Unit | None = None
    """None for a bare number or a percentage, which are in whatever unit the costs are."""
    is_percentage: bool = False

    @staticmethod
    def parse(budget: float | str) -> "Budget":
        """Read `200`, `"5%"`, `"200 reviews"`, `"2M tokens"`, `"$50"` or `"200 cost units"`."""
        unreadable = ProbeMonitorError(
            f"Cannot read the budget {budget!r}. Give an amount of 0 or more, "
            "such as 200, 5%, '2M tokens' or '$12.50'."
        )
        if not (form := _FORM.fullmatch(str(budget).strip().lower())):
            raise unreadable
        dollar_sign, digits, scale, suffix = form.groups()
        amount = None
        with suppress(ValueError):
            amount = parse_number(digits.replace("_", ""))
        two_units = dollar_sign and suffix not in ("", "usd")
        if amount is None or two_units:
            raise unreadable
        if suffix == "%" and amount > 100:
            raise ProbeMonitorError(f"A budget of {budget} is more than everything. Give at most 100%.")
        unit = "dollars" if "$" in (dollar_sign, suffix) else _UNITS.get(suffix)
        return Budget(amount * _SCALES[scale], unit, suffix == "%")

    def resolve(self, total: float, counted: bool) -> float:
        """The amount that may be spent.

        Args:
            total: What it would cost to review everything.
            counted: Whether the costs are a count of reviews, which must be whole.
        """
        if self.is_percentage:
            amount = total * (self.amount / 100)
            return math.floor(round(amount, 6)) if counted else amount
        if counted and self.amount != int(self.amount):
            hint = f" For a share of the episodes, write {self.amount * 100:g}%." if self.amount < 1 else ""
            raise ProbeMonitorError(f"A budget of {self.amount:g} is not a whole number of reviews.{hint}")
        return self.amount


def amount_text(amount: float, unit: Unit) -> str:
    """`200 reviews` or `$12.50`."""
    if unit == "dollars":
        return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.2g}"
    digits = f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"
    return f"{digits} {unit.removesuffix('s') if digits == '1' else unit}"
