"""Sessions, with the real OpenSSH and servers on loopback: whatever `ssh HOST` reaches."""

import asyncio
import dataclasses
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import asyncssh
import pytest

from lab.plugins import loopback, pipe
from lab.system import wait_until
from trtllm_deploy.node.protocol.errors import Absent, Failure
from trtllm_deploy.ssh import host_keys, local_tools, openssh, ssh_config
from trtllm_deploy.ssh.agent import Credentials

pytestmark = pytest.mark.skipif(not loopback.SSHD, reason="needs sshd")
PASSPHRASE = "it's $ecret\\n"
NONE = Credentials()
URL = "https://login.example.test/a/0000"
PIPE = f"{sys.executable} -I {pipe.__file__}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sshd")
    settings = [
        f"TrustedUserCAKeys {loopback.make_key(folder / 'ca')}.pub",
        "KexAlgorithms curve25519-sha256",
    ]
    with loopback.sshd(folder, *settings) as started:
        yield started


@pytest.fixture
def configure(server, ssh_folder):
    """Writes ssh_config. Every name leads to the server, with the key that it accepts."""

    def write(text="", key=server.folder / "user"):
        defaults = f"Host *\n HostName 127.0.0.1\n Port {server.port}\n"
        (ssh_folder / "config").write_text(f"{text}\n{defaults} IdentityFile {key}\n")

    write()
    return write


def pin(credentials=NONE, target="spark", **given):
    given = {"before": None, "given": "", "rented": False} | given
    return host_keys.pin(ssh_config.resolve("a", target), credentials, **given)


@pytest.fixture(autouse=True)
def nothing_lingers():
    yield
    while openssh._lingering:
        openssh._lingering.pop().close()


def says_hello(credentials=NONE, target="spark"):
    with openssh.Session(ssh_config.resolve("a", target), credentials) as session:
        return session.run("echo", "hello there").stdout == "hello there\n"


def public(key):
    return " ".join(key.with_name(f"{key.name}.pub").read_text().split()[:2])


def logins(server):
    return (server.folder / "sshd.log").read_text().count("Accepted publickey")


def encrypted_copy(server, folder):
    key = folder / "locked"
    key.write_text(server.key("user"))
    key.chmod(0o600)
    subprocess.run(["ssh-keygen", "-qp", "-a1", "-N", PASSPHRASE, "-f", key], check=True)
    return key


@pytest.mark.parametrize(
    ("config", "hops"),
    [
        ("Host spark\n ProxyJump one,two", 3),
        ("Host spark\n ProxyJump two\nHost two\n ProxyJump one\nHost one\n ProxyJump zero", 4),
        (f"Host spark\n HostName spark.local\n ProxyCommand {PIPE} %p", 1),
        (f"Host spark\n ProxyJump one\nHost one\n HostName no.invalid\n ProxyCommand {PIPE} %p", 2),
        ("RemoteCommand tmux\nRequestTTY force\nSessionType none\nLocalForward 1 x:1", 1),
    ],
)
def test_it_takes_any_route(server, configure, ssh_folder, config, hops):
    configure(config)
    before = logins(server)
    assert pin().host.host_key == public(server.folder / "host")
    assert logins(server) == before + hops
    assert not (ssh_folder / "known_hosts").exists()


def test_a_user_certificate_logs_in_and_an_expired_one_is_named(server, configure, ssh_folder):
    key = loopback.make_key(ssh_folder / "work")

    def issue(validity):
        options = ["-I", "me", "-n", server.user, "-V", validity, f"{key}.pub"]
        subprocess.run(["ssh-keygen", "-qs", server.folder / "ca", *options], check=True)
        (ssh_folder / "work-cert.pub").rename(ssh_folder / "issued.pub")

    configure(f"CertificateFile {ssh_folder}/issued.pub\nIdentitiesOnly yes", key)
    issue("-1h:+1h")
    assert says_hello()
    issue("-2h:-1h")
    with pytest.raises(Failure, match=r"certificate \S+issued.pub has not expired\.$"):
        says_hello()


def test_the_stacks_key_logs_in_through_a_jump_whatever_the_agent(
    server, configure, ssh_folder, monkeypatch
):
    monkeypatch.setenv("SSH_AUTH_SOCK", "/gone")
    configure("Host spark\n ProxyJump one\nHost *\n IdentitiesOnly yes", "/no/key")
    text = encrypted_copy(server, ssh_folder).read_text()
    assert says_hello(Credentials(text, PASSPHRASE))
    with pytest.raises(Failure, match="sshPrivateKey cannot be read"):
        says_hello(Credentials(text, "wrong"))
    with pytest.raises(Failure, match="`ssh-copy-id spark`"):
        says_hello()


def test_an_encrypted_key_file_needs_its_passphrase(server, configure, ssh_folder):
    key = encrypted_copy(server, ssh_folder)
    configure("Host spark\n ProxyJump one", key)
    assert says_hello(Credentials(passphrase=PASSPHRASE))
    for credentials in (NONE, Credentials(passphrase="wrong")):
        with pytest.raises(Failure, match=f"`ssh-add {key}`"):
            says_hello(credentials)


@pytest.mark.parametrize("known", [["host"], ["host-rsa"], ["ca", "host"]])
def test_the_key_in_known_hosts_is_pinned(server, configure, ssh_folder, known):
    keys = [public(server.folder / each) for each in known]
    lines = (f"[127.0.0.1]:{server.port} {key}\n" for key in keys)
    (ssh_folder / "known_hosts").write_text("".join(lines))
    assert pin().host.host_key == keys[-1]


@pytest.mark.parametrize("config", ["", "StrictHostKeyChecking no", "Host spark\n ProxyJump one"])
def test_a_changed_key_gets_no_login_even_over_a_shared_connection(server, configure, config):
    configure(config)
    pinned = pin()
    other = dataclasses.replace(pinned.host, host_key=public(server.folder / "ca"))
    with pytest.raises(Failure, match=r"host key of 127\.0\.0\.1 has changed"):
        pin(before=dataclasses.replace(pinned, host=other))


def test_a_jump_host_with_a_changed_key_is_told_apart(server, configure, ssh_folder):
    configure("Host spark\n ProxyJump one\nHost one\n HostKeyAlias one")
    (ssh_folder / "known_hosts").write_text(f"one {public(server.folder / 'ca')}\n")
    with pytest.raises(Failure, match="key of a jump host"):
        says_hello()


def test_a_closed_port_and_a_proxy_that_fails_are_reported_with_their_cause(configure):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        configure(f"Port {unused.getsockname()[1]}")
        with pytest.raises(Absent, match=r"^a cannot be reached.*Connection refused"):
            says_hello()
    configure("ProxyCommand sh -c 'echo the token has expired >&2'")
    with pytest.raises(Absent, match=r": the token has expired\. Check"):
        says_hello()


def test_threads_tunnels_and_shared_sessions_make_one_login(server, configure):
    before = logins(server)
    with openssh.Session(pin(), NONE).share() as session, ThreadPoolExecutor() as pool:
        answers = pool.map(lambda n: session.run("echo", str(n)).stdout, range(4))
        assert list(answers) == [f"{n}\n" for n in range(4)]
        openssh._lingering.pop().close()  # the lender ends first
        with (
            session.tunnel(server.port) as port,
            socket.create_connection(("127.0.0.1", port)) as through,
        ):
            assert through.recv(8) == b"SSH-2.0-"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
    assert logins(server) == before + 1


def test_more_commands_than_sshd_allows_on_one_connection_all_run(configure, tmp_path):
    meet = f"touch {tmp_path}/$$; until [ $(ls {tmp_path} | wc -l) = 12 ]; do sleep 0.1; done"
    with openssh.Session(pin(), NONE) as session, ThreadPoolExecutor(12) as pool:
        done = pool.map(lambda _: session.run("sh", "-c", meet, seconds=120), range(12))
        assert [each.returncode for each in done] == [0] * 12


def test_a_killed_process_leaves_no_file_and_no_connection(configure, server):
    program = """
import os, sys
from trtllm_deploy.ssh import agent, openssh, ssh_config
session = openssh.Session(ssh_config.resolve("a", "spark"), agent.Credentials(sys.stdin.read()))
print(session.command()[2], session._holder.pid, flush=True)
os.kill(os.getpid(), 9)
"""
    control, pid = local_tools.run(
        sys.executable, "-c", program, stdin=server.key("user")
    ).stdout.split()
    wait_until(lambda: not os.path.lexists(control.rpartition("/")[0]), "the folder to go")
    state = ("ps", "-o", "stat=", "-p", pid)
    wait_until(lambda: local_tools.run(*state).stdout[:1] in ("", "Z"), "ssh to end")


@pytest.fixture
def approval(configure):
    """A server that, like Tailscale SSH in check mode, shows a link and waits for this event."""
    approved, loop = threading.Event(), asyncio.new_event_loop()

    class Server(asyncssh.SSHServer):
        def connection_made(self, conn):
            self.connection = conn

        async def begin_auth(self, username):
            self.connection.send_auth_banner(f"# Approve this login at {URL}\n")
            await asyncio.to_thread(approved.wait)
            return False

    async def echo(process):
        process.stdout.write(process.command.partition(";")[0].removeprefix("echo ") + "\n")
        await process.stdin.read()
        process.exit(0)

    async def listen():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        return await asyncssh.listen(
            "127.0.0.1", 0, server_factory=Server, server_host_keys=keys, process_factory=echo
        )

    configure(f"Port {loop.run_until_complete(listen()).get_port()}")
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield approved
    approved.set()
    loop.call_soon_threadsafe(loop.stop)


def test_a_link_to_approve_the_login_is_shown_and_waited_for(approval, capsys, monkeypatch):
    monkeypatch.setattr(openssh, "BANNER_SECONDS", 0)
    login = ssh_config.resolve("a", "spark")
    with openssh.Session(login, NONE) as session, ThreadPoolExecutor() as pool:
        answer = pool.submit(session.run, "echo", "in")
        wait_until(lambda: URL in capsys.readouterr().err, "the link")
        approval.set()
        assert answer.result().stdout == "in\n"


def test_a_login_that_nobody_approves_ends_with_the_link(approval, monkeypatch):
    monkeypatch.setattr(openssh, "BANNER_SECONDS", 0)
    monkeypatch.setitem(openssh.route.KEEPALIVE, "ServerAliveInterval", "1")
    monkeypatch.setitem(openssh.route.KEEPALIVE, "ServerAliveCountMax", "3")
    with pytest.raises(Failure, match=f"open {URL} in a browser"):
        says_hello()


def test_a_link_in_a_notice_does_not_hide_why_a_login_failed(configure, monkeypatch):
    monkeypatch.setattr(openssh, "BANNER_SECONDS", 0)
    configure(f"ConnectTimeout 1\nProxyCommand sh -c 'echo Our terms: {URL} >&2; cat >/dev/null'")
    with pytest.raises(Absent, match="timed out"):
        says_hello()


def test_a_local_program_that_hangs_ends_in_an_error():
    with pytest.raises(Failure, match="sleep did not finish"):
        local_tools.run("sleep", "60", seconds=0.05)
