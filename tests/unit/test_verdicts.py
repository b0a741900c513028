"""We say nothing to the engine that upstream's own code has not been found to accept."""

import json

import pytest

from lab import rendered
from lab.engine import arguments, verdicts

STARTS = rendered.starts()
ROUTES = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/embeddings": "embed",
}


def refused(version, block, given):
    return [".".join(each.path) for each in verdicts.refusals(version, block, given)]


@pytest.mark.parametrize("start", STARTS, ids=lambda start: start.name)
def test_each_flag_and_option_has_an_accepting_verdict(start, tmp_path):
    file = tmp_path / "options.yaml"
    file.write_text(json.dumps(start.options))
    arguments.parse([*start.argv[:-1], str(file)], start.version)


def test_each_request_field_has_an_accepting_verdict_in_every_shipped_version(tmp_path):
    sent = rendered.requests(tmp_path)
    assert {each["path"] for each in sent} == ROUTES.keys()
    assert {"tools", "response_format", "stop_token_ids"} <= {k for e in sent for k in e["body"]}
    for version in {start.version for start in STARTS}:
        for each in sent:
            if (route := ROUTES[each["path"]]) in verdicts.table(version):
                assert refused(version, route, each["body"]) == [], version


@pytest.mark.parametrize(
    ("field", "value", "path", "later"),
    [
        ("prompt_cache_key", "k", "prompt_cache_key", False),
        ("store", False, "store", False),
        ("max_tokens", "many", "max_tokens", False),
        ("tool_choice", "required", "tool_choice", True),
        ("tools", [{"function": {"name": "f", "strict": True}}], "tools.function.strict", True),
    ],
)
def test_a_field_without_one_is_found(field, value, path, later):
    assert refused("1.3.0rc13", "chat", {field: value}) == [path]
    assert refused("1.3.0rc28", "chat", {field: value}) == ([] if later else [path])
