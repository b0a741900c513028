"""Chat services' webhooks. Each refuses and answers as its documentation says."""

import json
import threading
from collections.abc import Callable
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

# Given the path, the headers and the body: the status, the answer, and the text that people see.
Reply = tuple[int, object, str]
Service = Callable[[str, Message, dict[str, Any]], Reply]
BOT, USER, TOKEN = "123456:canary-token", "userId", "canary-token"


def _attachments(body: dict[str, Any]) -> str:
    parts = [each.get(key) for each in body.get("attachments", ()) for key in ("title", "text")]
    return "\n".join(filter(None, [body.get("text"), *parts]))


def slack(_path: str, _headers: Message, body: dict[str, Any]) -> Reply:
    shown = _attachments(body)
    return (200, "ok", shown) if shown else (400, "no_text", "")


def discord(_path: str, _headers: Message, body: dict[str, Any]) -> Reply:
    embeds = body.get("embeds") or []
    if not (body.get("content") or embeds):
        return 400, {"message": "Cannot send an empty message", "code": 50006}, ""
    if any(len(each["title"]) > 256 or len(each["description"]) > 4096 for each in embeds):
        return 400, {"message": "Invalid Form Body", "code": 50035}, ""
    return 204, "", "\n".join(f"{each['title']}\n{each['description']}" for each in embeds)


def teams(_path: str, _headers: Message, body: dict[str, Any]) -> Reply:
    """A workflow made from the template "Send webhook alerts to a channel"."""
    kind = "application/vnd.microsoft.card.adaptive"
    cards = [each["content"] for each in body.get("attachments", ()) if each["contentType"] == kind]
    if body.get("type") != "message" or not cards:
        return 400, {"error": {"code": "TriggerInputSchemaMismatch"}}, ""
    return 202, "", "\n".join(block["text"] for card in cards for block in card["body"])


def rocketchat(path: str, headers: Message, body: dict[str, Any]) -> Reply:
    if not path.startswith("/hooks/"):
        if (headers["X-User-Id"], headers["X-Auth-Token"]) != (USER, TOKEN):
            return 401, {"status": "error", "message": "You must be logged in to do this."}, ""
        if (path, body.get("channel")) != ("/api/v1/chat.postMessage", "#ops"):
            return 400, {"success": False, "error": "invalid-channel"}, ""
    return 200, {"success": True}, _attachments(body)


def telegram(path: str, _headers: Message, body: dict[str, Any]) -> Reply:
    def refusal(status: int, why: str) -> Reply:
        return status, {"ok": False, "error_code": status, "description": why}, ""

    if path != f"/bot{BOT}/sendMessage":
        return refusal(401, "Unauthorized")
    if str(body.get("chat_id")) != "-1001":
        return refusal(400, "Bad Request: chat not found")
    if not 0 < len(text := body.get("text", "")) <= 4096 or (
        body.get("parse_mode") and "<" in text
    ):
        return refusal(400, "Bad Request: can't parse entities")
    return 200, {"ok": True, "result": {"message_id": 1, "chat": {"id": -1001}}}, text


class Chat(ThreadingHTTPServer):
    """One service on loopback."""

    daemon_threads = True

    def __init__(self, service: Service) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.service, self.address = service, f"127.0.0.1:{self.server_address[1]}"
        self.shown: list[str] = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Chat

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, answer, shown = self.server.service(self.path, self.headers, body)
        if status < 300:
            self.server.shown.append(shown)
        self.send_response(status)
        self.send_header(
            "Content-Type", "text/plain" if isinstance(answer, str) else "application/json"
        )
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    def log_message(self, *_: object) -> None:
        pass
