"""Two models behind the real HAProxy, with clients for them."""

import contextlib
import http.client
import json
import time
from collections.abc import Iterator

import httpx

from trtllm_deploy.node.protocol.gateway import Gateway, Route

from . import team
from .echo import Echo
from .proxy import Proxy, grant
from .system import wait_until

KEYS = {"default": "key-of-the-team-0123", "ci": "key-of-the-ci-job-0123"}
HI = [{"role": "user", "content": "Hi"}]
LONG = [{"role": "user", "content": 'say "model": "chat", \\" } ] é\n' * 100_000}]


class FrontDoor:
    """`chat` on the replicas a, b and c, and `org/small` on s."""

    def __init__(self, folder):
        self.proxy = Proxy(folder)
        self.a, self.b, self.c, self.s = self.replicas = [Echo(name) for name in "abcs"]
        self.routes = [
            Route("chat", [each.upstream for each in self.replicas[:3]], ["default"]),
            Route("org/small", [self.s.upstream]),
        ]
        self.url = f"http://127.0.0.1:{self.proxy.port}/v1"
        self.api = self.client(KEYS["default"])
        headers = {"Authorization": f"Bearer {KEYS['default']}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=30)

    def apply(self, keys=KEYS, ci=None, **gateway):
        """`ci` has the limits of the key with that label."""
        limits = {"ci": ci or {}}
        grants = [grant(label, key, **limits.get(label, {})) for label, key in keys.items()]
        self.proxy.apply(Gateway("api", "", self.proxy.port, self.routes, **gateway), grants)

    def client(self, key):
        return team.client(self.url, key)

    def chat(self, model="chat", messages=HI, api=None, **more):
        return (api or self.api).chat.completions.create(model=model, messages=messages, **more)

    def sending(self, path, request):
        """A connection that has sent this request. Closing it hangs up."""
        connection = http.client.HTTPConnection("127.0.0.1", self.proxy.port)
        connection.request("POST", f"/v1/{path}", json.dumps(request), dict(self.http.headers))
        return contextlib.closing(connection)

    def take_down(self, *replicas):
        self.proxy.down = {each.upstream.id for each in replicas}
        time.sleep(1)  # the time that the gateway is allowed

    def logged(self, count):
        """The log, once it has this many requests."""
        wait_until(lambda: len(self.proxy.requests()) >= count, "the log")
        return self.proxy.requests()

    def release(self):
        for each in self.replicas:
            each.release.set()


@contextlib.contextmanager
def front_door(tmp_path_factory) -> Iterator[FrontDoor]:
    door = FrontDoor(tmp_path_factory.mktemp("proxy"))  # a socket's path must be short
    yield door
    for each in (door.api, door.http, door.proxy, *door.replicas):
        each.close()
