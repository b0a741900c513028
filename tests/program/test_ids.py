"""A changed id restarts every user's model, so a new version must not change one needlessly."""

import dataclasses

from trtllm_deploy.node import protocol


def test_a_new_field_changes_no_id_or_request_until_it_is_used():
    fields = [
        ("release", protocol.Release),
        ("extra", list, dataclasses.field(default_factory=list)),
    ]
    old, new = (dataclasses.make_dataclass("Record", each) for each in (fields[:1], fields))
    assert protocol.digest(new("a")) == protocol.digest(old("a")) != protocol.digest(new("a", [1]))
    assert protocol.encode_request(new("a")) == protocol.encode_request(old("a"))
