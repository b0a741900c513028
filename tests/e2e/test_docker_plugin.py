"""RemoteImage through a real sshd and `docker system dial-stdio`, to a minimal daemon."""

import base64
import http.server
import json
import shutil
import socketserver
import tempfile
import threading
import urllib.parse

import pulumi
import pulumi_docker
import pytest
from pulumi import automation

from lab import toolchain
from lab.plugins import loopback, workspace

pytestmark = [
    pytest.mark.skipif(not (loopback.SSHD and shutil.which("docker")), reason="no sshd or docker"),
    pytest.mark.skipif(bool(toolchain.official_plugin("docker")), reason="tests the stand-in"),
]

IMAGE = "registry.example/team/image:1"


class Daemon(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(json.dumps(body))))
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        known = self.path in ["/_ping", *(f"/images/{name}/json" for name in self.server.images)]
        self.reply(200 if known else 404, {"Id": "sha256:1", "RepoDigests": ["image@sha256:2"]})

    def do_POST(self):
        login = json.loads(base64.urlsafe_b64decode(self.headers["X-Registry-Auth"]))
        if login.get("password") != "right":
            return self.reply(500, {"message": "unauthorized"})
        self.server.images.update(urllib.parse.parse_qs(self.path.partition("?")[2])["fromImage"])
        return self.reply(200, {})

    def do_DELETE(self):
        self.server.images.clear()
        self.reply(200, [])


@pytest.fixture
def daemon():
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socketserver.ThreadingUnixStreamServer(f"{folder}/docker", Daemon) as server,
    ):
        server.images = set()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_an_image_is_pulled_with_a_login_read_back_and_kept(daemon, tmp_path):
    docker = f"{shutil.which('docker')} -H unix://{daemon.server_address}"
    password = "wrong"

    def program():
        options = ["-F", "/dev/null", "-i", str(tmp_path / "user"), "-oStrictHostKeyChecking=no"]
        provider = pulumi_docker.Provider(
            "head",
            host=f"ssh://{sshd.user}@127.0.0.1:{sshd.port}",
            ssh_opts=[*options, "-oUserKnownHostsFile=/dev/null"],
            registry_auth=[
                pulumi_docker.ProviderRegistryAuthArgs(
                    address="registry.example",
                    username="u",
                    password=pulumi.Output.secret(password),
                )
            ],
        )
        opts = pulumi.ResourceOptions(provider=provider)
        image = pulumi_docker.RemoteImage("image", name=IMAGE, keep_locally=True, opts=opts)
        pulumi.export("id", image.image_id)

    with loopback.sshd(tmp_path, f"ForceCommand {docker} system dial-stdio") as sshd:
        stack = workspace.inline_stack(tmp_path, program)
        with pytest.raises(automation.CommandError, match="from daemon: unauthorized"):
            stack.up()
        password = "right"
        assert stack.up().outputs["id"].value == "sha256:1"
        assert set(stack.preview().change_summary) == {"same"}
        daemon.images.clear()
        assert stack.refresh().summary.resource_changes["delete"] == 1
        stack.up()
        stack.destroy()
    assert daemon.images == {IMAGE}
