"""`trtllm-deploy keys`: edits the API keys in a stack's config, and lists the gateway's."""

import re
import secrets
import time
from argparse import Namespace
from datetime import datetime, timezone

from ..inference.openai_api import Json
from ..node import protocol
from ..node.protocol import Grant
from ..node.protocol.errors import Failure
from ..plan import endpoints
from ..settings import Settings, validated
from ..settings.access import LABEL, LABEL_REMEDY, KeyLimits, check_keys
from ..settings.exposure import model_names
from ..settings.fields import SALVAGE, suggest
from ..settings.secrets import api_keys, secret_key, secret_of
from ..settings.spelling import trim
from ..ssh import remote_node
from . import output
from .deployment import Deployment
from .project import Config


class _Config(Config):
    def __init__(self, stack: str | None, *, reveal: bool) -> None:
        super().__init__(stack, reveal=reveal)
        typed = {secret: name for name in self.values if (secret := secret_key(name))}
        self.names = {label: typed[secret] for label, secret in api_keys(typed).items()}
        self.settings = Settings.model_validate(self.values, context=SALVAGE)
        try:
            entries = self.values.get("keys") or []
            self._limits = [(KeyLimits.model_validate(each), each) for each in entries]
        except (TypeError, ValueError):
            raise Failure("The setting `keys` cannot be read. `pulumi preview` says why.") from None

    def limits(self, label: str) -> KeyLimits | None:
        return next((limits for limits, _ in self._limits if limits.name == label), None)

    def set_limits(self, label: str, entry: Json | None) -> None:
        """Leaves the other keys' entries as they were typed."""
        entries = [typed for limits, typed in self._limits if limits.name != label]
        if entries := [*entries, *filter(None, [entry])]:
            self.set("keys", entries)
        else:
            self.remove("keys")

    def grant(self, label: str) -> Grant:
        key = trim(self.values[self.names[label]])
        return endpoints.grant(key, self.limits(label) or KeyLimits(name=label))


def run(args: Namespace) -> int:
    action = {"add": _add, "revoke": _revoke}.get(args.action, _list)
    action(_Config(args.stack, reveal=action is _list), args)
    return 0


def _list(config: _Config, args: Namespace) -> None:
    configured = list(map(config.grant, config.names))
    try:
        keys = compare(configured, _accepted(args.stack), time.time())
    except Failure as error:
        keys = [_describe(each) | {"works": None, "status": "unknown"} for each in configured]
        output.note(f"The gateway was not asked, so these are only the config's keys. {error}")
    if args.json:
        output.print_json(keys)
    elif keys:
        headings = ("key", "models", "requests a minute", "expires", "status")
        output.print_table(headings, *map(_row, keys))
    else:
        output.note("This stack has no API key. `trtllm-deploy keys add LABEL` makes one.")


def _accepted(stack: str | None) -> list[Grant]:
    deployment = Deployment.read(stack)
    with deployment.session(deployment.first_host) as session:
        grants = remote_node.call(session, "accepted-keys", {})["grants"]
    if grants is None:
        raise Failure(f"No gateway is running on {deployment.first_host}.")
    return protocol.decode(list[Grant], grants)


def compare(configured: list[Grant], accepted: list[Grant], now: float) -> list[Json]:
    """A row for each key of the gateway's, with the limits in effect, and each that it lacks."""
    wanted, rows = {each.sha256: each for each in configured}, []
    for each in accepted:
        works = not 0 < each.expires <= now
        status = "works" if works else "expired"
        if each.sha256 not in wanted:
            status += ", and is revoked at the next up"
        elif wanted.pop(each.sha256) != each:
            status += ", and changes at the next up"
        rows.append(_describe(each) | {"works": works, "status": status})
    waiting = {"works": False, "status": "starts at the next up"}
    rows += [_describe(each) | waiting for each in wanted.values()]
    return sorted(rows, key=lambda row: row["name"])


def _describe(grant: Grant) -> Json:
    expires = (
        datetime.fromtimestamp(grant.expires, timezone.utc).isoformat() if grant.expires else None
    )
    return {
        "name": grant.label,
        "models": grant.models,
        "requestsPerMinute": grant.requests_per_minute or None,
        "expires": expires,
    }


def _row(key: Json) -> tuple[str, ...]:
    models, rate = ", ".join(key["models"]) or "all", str(key["requestsPerMinute"] or "no limit")
    return key["name"], models, rate, key["expires"] or "never", key["status"]


def _add(config: _Config, args: Namespace) -> None:
    label = args.label
    if not re.fullmatch(LABEL, label):
        raise Failure(f"This label cannot be used: {LABEL_REMEDY}.")
    if label in config.names and not args.replace:
        raise Failure(f"There is a key {label} already. To give it a new value, add --replace.")
    limits = config.limits(label) or KeyLimits(name=label)
    asked = {
        "models": args.model,
        "requestsPerMinute": args.requests_per_minute,
        "expires": getattr(args, "expires", None),
    }
    if given := {name: value for name, value in asked.items() if value}:
        entry = limits.model_dump(by_alias=True, exclude_defaults=True) | given
        try:
            limits = validated(KeyLimits, entry)
        except ValueError as error:
            raise Failure(str(error)) from None
        if errors := check_keys([label], [limits], model_names(config.settings)).errors:
            raise Failure(errors[0].replace("keys[0].models", "--model"))
        config.set_limits(label, entry)  # first, so that a failure leaves no key without its limits
    key = f"sk-{secrets.token_hex(24)}"
    config.set_secret(config.names.get(label, secret_of(label)), key)
    if args.json:
        output.print_json(_describe(endpoints.grant(key, limits)) | {"key": key})
    else:
        print(key)
    output.note(f"The key {label} works after `pulumi up`.")


def _revoke(config: _Config, args: Namespace) -> None:
    label = args.label
    if label not in config.names and not config.limits(label):
        labels = ", ".join(config.names) or "none"
        raise Failure(
            f"There is no key {label}{suggest(label, config.names)}. There are: {labels}."
        )
    is_last = list(config.names) == [label]
    if is_last and config.settings.expose == "lan":
        raise Failure(
            f"{label} is the last key, and expose: lan needs one. Add another first, or run "
            "`pulumi config set expose loopback`."
        )
    if is_last:
        output.note(f"{label} is the last key. Without it, the endpoint asks for none.")
    if not (args.yes or output.confirm(f"Revoke the key {label}?")):
        raise Failure("Nothing was changed. To revoke it with no question, add --yes.")
    if label in config.names:
        config.remove(config.names[label])
    if config.limits(label):
        config.set_limits(label, None)
    if args.json:
        output.print_json({"revoked": label})
    output.note(f"The key {label} keeps working until you run `pulumi up`.")
