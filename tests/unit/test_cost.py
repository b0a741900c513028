"""What `status` says a rented VM has cost."""

from datetime import datetime, timezone

import pytest

from trtllm_deploy.vendors import cost, massed_compute_api

NOW = datetime(2026, 3, 2, 12, 30, tzinfo=timezone.utc).timestamp()


def shown(outputs):
    return [cost.describe(cost.so_far(vm, NOW)) for vm in outputs["rented"].values()]


@pytest.mark.parametrize(
    ("created", "price", "text"),
    [
        ("2026-03-01T10:00:00.000Z", "2.730000", "for 26 h 30 min at $2.73 an hour, about $72.3"),
        ("2026-03-02T05:00:00.12345-06:00", "2", "for 1 h 30 min at $2.00 an hour, about $3.00"),
        ("2026-03-02 12:00:00", None, "for 0 h 30 min at an unknown price."),
        ("2026-03-02T12:31:00Z", "2", "for 0 h 0 min at $2.00 an hour, about $0.00"),
        (None, "2", "for an unknown time at $2.00 an hour."),
    ],
)
def test_from_the_vendors_reply_to_the_status_line(created, price, text):
    vm = massed_compute_api._vm({"uuid": "u", "created": created, "product": {"price_hr": price}})
    [line] = shown(
        {"rented": {"a": {"hourlyPrice": vm.hourly_price, "launchedAt": vm.launched_at}}}
    )
    assert line.startswith(text)
