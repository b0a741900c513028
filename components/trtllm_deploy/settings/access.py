"""Who may use the endpoint: the gateway's settings, and the limits of each API key."""

import ipaddress
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timezone
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from .fields import Count, Findings, Image, Listed, Model, Port, Text, matching, suggest
from .secrets import DEFAULT_LABEL, secret_of

HAPROXY = "haproxy:3.0.25"
DEFAULT_PORT = 8000
LABEL = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
LABEL_REMEDY = "a key's label is up to 63 of A-Z a-z 0-9 _ and -, and starts with a letter or digit"


def _origin(text: str) -> str:
    """An origin as a browser sends it: in lower case, with no path and no default port."""
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?/?", text.lower())
    if text == "*":
        return text
    if not found or not text.isascii():
        raise ValueError(
            "write a scheme and a host, with no path, such as https://chat.example.com"
        )
    default = (found[1], found[3]) in (("http", ":80"), ("https", ":443"))
    return f"{found[1]}://{found[2]}{'' if default else found[3] or ''}"


def _interface_or_address(text: str) -> str:
    try:
        address = ipaddress.ip_address(text.strip("[]"))
    except ValueError:
        if re.fullmatch(r"[A-Za-z][\w.-]{0,14}", text, re.ASCII) and text != "localhost":
            return text
        raise ValueError(
            "write an interface, such as tailscale0, or one IP address with no port"
        ) from None
    if address.is_unspecified:
        raise ValueError("that is every address; remove the setting to listen on all of them")
    if "%" in text:
        raise ValueError("write the interface alone, or an address that needs no interface")
    return str(address)


def _not_caddy(image: str) -> str:
    if "caddy" in re.split("[:@]", image.rpartition("/")[2])[0]:
        raise ValueError(f"the gateway is HAProxy; remove this, or name your copy of {HAPROXY}")
    return image


def _moment(value: object) -> str:
    """In ISO 8601. Pulumi rewrites a date with no quotes as "2027-03-01 00:00:00 +0000 UTC"."""
    text = re.sub(r" ([+-]\d\d)(\d\d) \S+$", r"\1:\2", str(value).strip()).replace("Z", "+00:00")
    try:
        moment = datetime.fromisoformat(text) if re.match(r"[2-9]\d{3}-", text) else None
    except ValueError:
        moment = None
    if not moment:
        raise ValueError('write a date or a time, such as "2027-03-01" or "2027-03-01T18:00+01:00"')
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).isoformat()


_ServerName = Annotated[
    Text, matching(r"[\w:][\w.:-]*", "write a DNS name or an IP address, with no scheme")
]


class Gateway(Model):
    """The HAProxy in front of the engines, with `models` or `expose: lan`."""

    port: Port | None = Field(
        default=None,
        description=f"Its port. Default: {DEFAULT_PORT} with `models`, else `serve.port` + 1.",
    )
    tls: bool = Field(default=False, description="Serves HTTPS, with a CA of its own.")
    names: list[_ServerName] = Field(
        default=[], description="Names and addresses for the certificate."
    )
    origins: list[Annotated[str, AfterValidator(_origin)]] = Field(
        default=[], description="The web origins whose pages may call it (CORS), or `'*'`."
    )
    listen: Annotated[Text, AfterValidator(_interface_or_address)] | None = Field(
        default=None,
        description="With `expose: lan`, the one interface or address to listen on. Default: all.",
    )
    agents: bool = Field(
        default=False,
        description="Serves Anthropic's API too, and takes the fields that coding agents send.",
    )
    image: Annotated[Image, AfterValidator(_not_caddy)] = Field(
        default=HAPROXY, description="Its pinned image: HAProxy 3.0 or later, with Lua."
    )

    def port_beside(self, engine_port: int) -> int:
        return self.port or engine_port + 1


class KeyLimits(Model):
    """What one API key may do. A key with no entry may use every model, as often as it likes."""

    name: Annotated[Text, matching(LABEL, LABEL_REMEDY)] = Field(
        description=f"The LABEL of its secret `apiKey-LABEL`, or `{DEFAULT_LABEL}` for `apiKey`."
    )
    models: Annotated[list[Text], Listed] = Field(
        default=[], description="The models that it may use. Default: all."
    )
    requests_per_minute: Annotated[Count, Field(le=1_000_000)] | None = Field(
        default=None, description="How many generations it may start in a minute."
    )
    expires: Annotated[str, BeforeValidator(_moment)] | None = Field(
        default=None,
        description="When it stops working: a date, meaning its start in UTC, or a date and time.",
    )

    @property
    def expires_at(self) -> int:
        """In Unix time, or 0 for never."""
        return int(datetime.fromisoformat(self.expires).timestamp()) if self.expires else 0


def check_gateway(gateway: Gateway, port: int, engine_ports: Collection[int]) -> Findings:
    """`engine_ports` are those on the gateway's own host."""
    found = Findings()
    if port in (*engine_ports, 65536):
        found.errors.append("gateway.port: set a port other than serve.port")
    return found


def check_keys(
    labels: Collection[str], limits: Sequence[KeyLimits], models: Collection[str]
) -> Findings:
    """`models` has every name and alias."""
    found = Findings()
    for label in labels:
        if not re.fullmatch(LABEL, label):
            found.errors.append(f"{secret_of(label)}: {LABEL_REMEDY}")
    for label, count in Counter(each.name for each in limits).items():
        if count > 1:
            found.errors.append(f"keys: {label} has {count} entries; keep one")
    for index, each in enumerate(limits):
        if each.name not in labels:
            found.errors.append(
                f"keys[{index}].name: there is no key {each.name}{suggest(each.name, labels)}; "
                f"remove this entry, or run `pulumi config set --secret {secret_of(each.name)}`"
            )
        found.errors.extend(
            f"keys[{index}].models: {name} is not served{suggest(name, models)}; "
            f"choose from {', '.join(models)}"
            for name in each.models
            if name not in models
        )
    return found


def check_distinct(keys: Mapping[str, str]) -> Findings:
    """The gateway tells keys apart by value. `keys` has the values, by label."""
    first = {value: label for label, value in reversed(list(keys.items()))}
    return Findings(
        [
            f"{secret_of(label)}: is the same as {secret_of(first[value])}; give each its own value"
            for label, value in keys.items()
            if value and first[value] != label
        ]
    )
