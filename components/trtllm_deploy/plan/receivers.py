"""Alertmanager's receiver for a webhook's URL. Each service refuses or garbles the others' bodies.

Secrets go into files of their own, so that Alertmanager's API does not show them.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, parse_qs, unquote, urlencode, urlsplit

FOLDER = "/etc/alertmanager"
_URL_FILE = f"{FOLDER}/webhook"
_TITLE = "{{ .Status | toUpper }}: {{ .CommonLabels.alertname }}"
_TEXT = "{{ range .Alerts }}{{ .Annotations.summary }}\n{{ .Annotations.description }}\n{{ end }}"
# The format of the URLs that match, as `host/path`.
_USUAL = {
    "slack": r"hooks\.slack\.com/.*",
    "discord": r"(\w+\.)?discord(app)?\.com/api/(v\d+/)?webhooks/.*",
    "teams": r"[^/]+\.(logic\.azure|powerplatform|webhook\.office)\.com/.*",
    "telegram": r"api\.telegram\.org/.*",
    "ntfy": r"ntfy\.[^/]+/.*",
    "rocketchat": r".*/hooks/\w{17,24}/[\w%]{48,}",
}


@dataclass(frozen=True)
class Receiver:
    kind: str  # the key in Alertmanager's configuration, without `_configs`
    settings: dict[str, Any]
    files: dict[str, str]

    def named(self, name: str) -> dict[str, Any]:
        return {"name": name, f"{self.kind}_configs": [{"send_resolved": True} | self.settings]}


def of(url: str, chosen: str | None) -> Receiver:
    """Raises a ValueError, which never holds the URL, if it lacks what its format needs."""
    parts = urlsplit(url)
    place = f"{parts.hostname}{parts.path}"
    usual = next((name for name, form in _USUAL.items() if re.fullmatch(form, place)), None)
    # Rocket.Chat takes Slack's body, but Alertmanager takes its answer for a failure, and repeats.
    if (usual, chosen) == ("rocketchat", "slack"):
        chosen = None
    return _FORMATS[chosen or usual or "alertmanager"](parts)


def _posting(kind: str, url_key: str, **settings: Any) -> Callable[[SplitResult], Receiver]:
    return lambda url: Receiver(kind, {url_key: _URL_FILE} | settings, {"webhook": url.geturl()})


def _telegram(url: SplitResult) -> Receiver:
    token, query = re.fullmatch(r"/bot(\d+:[\w-]+)(/\w*)?", url.path), parse_qs(url.query)
    ids = {key: query[key][0] for key in ("chat_id", "message_thread_id") if key in query}
    if not (token and "chat_id" in ids and all(re.fullmatch(r"-?\d+", n) for n in ids.values())):
        raise ValueError(
            "for Telegram, write https://api.telegram.org/botTOKEN/sendMessage?chat_id=NUMBER"
        )
    settings = {
        "api_url": f"{url.scheme}://{url.netloc}",
        "bot_token_file": f"{FOLDER}/token",
        "message": f"{_TITLE}\n{_TEXT}",
        "parse_mode": "",
    }
    numbers = {key: int(text) for key, text in ids.items()}
    return Receiver("telegram", settings | numbers, {"token": token[1]})


def _rocketchat(url: SplitResult) -> Receiver:
    if "/hooks/" in url.path:
        # Alertmanager's receiver for Rocket.Chat posts only to its REST API. An incoming webhook
        # needs a `text`, and this is the receiver that sends one and expects no particular answer.
        return _posting("msteams", "webhook_url_file", title=_TITLE, text=f"{_TITLE}\n{_TEXT}")(url)
    room = re.fullmatch(r"(.*)/(?:channel|group)/([^/]+)/?", url.path)
    if not (room and url.username and url.password):
        raise ValueError(
            "for Rocket.Chat, paste an incoming webhook's URL, or write "
            "https://USER_ID:TOKEN@HOST/channel/NAME with a personal access token"
        )
    settings = {
        "api_url": f"{url.scheme}://{url.netloc.rpartition('@')[2]}{room[1]}",
        "token_id_file": f"{FOLDER}/user",
        "token_file": f"{FOLDER}/token",
        "channel": f"#{unquote(room[2])}",
        "title": _TITLE,
        "title_link": "",
        "text": _TEXT,
    }
    files = {"user": unquote(url.username), "token": unquote(url.password)}
    return Receiver("rocketchat", settings, files)


def _ntfy(url: SplitResult) -> Receiver:
    """Alertmanager has no receiver for it, but ntfy 2.10 and later fill templates from the body."""
    templates = {
        "template": "yes",
        "title": "{{.status}}: {{.commonLabels.alertname}}",
        "message": "{{range .alerts}}{{.annotations.summary}}. "
        "{{.annotations.description}} {{end}}",
    }
    given = parse_qs(url.query)
    if not given.keys() & {"template", "tpl"}:
        url = url._replace(query=urlencode(templates | given, doseq=True))
    return _posting("webhook", "url_file", max_alerts=2)(url)  # a message has 4,096 bytes at most


_FORMATS: dict[str, Callable[[SplitResult], Receiver]] = {
    "alertmanager": _posting("webhook", "url_file"),
    "slack": _posting("slack", "api_url_file", title=_TITLE, text=_TEXT),
    "discord": _posting("discord", "webhook_url_file", title=_TITLE, message=_TEXT),
    "teams": _posting("msteamsv2", "webhook_url_file", title=_TITLE, text=_TEXT),
    "telegram": _telegram,
    "rocketchat": _rocketchat,
    "ntfy": _ntfy,
}


def heartbeat(url: str) -> Receiver:
    settings = {"url_file": f"{FOLDER}/heartbeat", "send_resolved": False}
    return Receiver("webhook", settings, {"heartbeat": url})
