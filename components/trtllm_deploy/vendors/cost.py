"""What a rented VM has cost so far, from its entry in the stack output `rented`."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypedDict


class Cost(TypedDict):
    """In US dollars. A figure that the vendor did not give is None."""

    hourly_price: float | None
    launched_at: str | None
    hours: float | None
    cost: float | None


def so_far(vm: Mapping[str, Any], now: float) -> Cost:
    """An estimate: the vendor's rounding, discounts and taxes are not known."""
    price, launched = vm.get("hourlyPrice"), vm.get("launchedAt")
    hours = max(0, now - datetime.fromisoformat(launched).timestamp()) / 3600 if launched else None
    cost = None if hours is None or price is None else round(hours * price, 2)
    return Cost(hourly_price=price, launched_at=launched, hours=hours, cost=cost)


def describe(figures: Cost) -> str:
    """For a VM that is running."""
    until = "" if figures["cost"] is None else " so far"
    return f"{spent(figures)}{until}. It bills until `pulumi destroy`."


def spent(figures: Cost) -> str:
    price, hours = figures["hourly_price"], figures["hours"]
    rate = "an unknown price" if price is None else f"${price:.2f} an hour"
    total = "" if figures["cost"] is None else f", about ${figures['cost']:,.2f}"
    age = "an unknown time" if hours is None else f"{int(hours)} h {int(hours * 60) % 60} min"
    return f"for {age} at {rate}{total}"
