"""Install, drift and cleanup, on an in-memory host."""

from unittest import mock

import pytest

from lab.memory import requests
from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Failure

DAMAGE = {"half": lambda text: text[: len(text) // 2], "empty": lambda _: ""}
DAMAGE |= {"zeros": lambda text: "\0" * len(text), "other JSON": lambda _: "[7]"}


@pytest.fixture
def before(host):
    requests.model(host)
    host.run("docker", "run", "--name", "theirs", "--detach", requests.IMAGE, "sleep", "infinity")
    host.write("/etc/systemd/system/theirs.service", "[Service]\n")
    return host.snapshot()


@pytest.fixture
def head(host, before):
    host.install(docker_group=True)
    host.deploy()
    return host


def clean(host, part="host", owner="h100"):
    host.verb("cleanup", protocol.Cleanup("trtllm/test", part, owner))


def versions(host):
    return len(list(host.path(paths.PROGRAM).glob("*.pyz")))


def test_cleanup_removes_all_of_ours_and_nothing_else(head, before):
    clean(head)
    assert head.snapshot() == before


def test_cleanup_works_on_a_full_disk(head, before):
    head.disk_full = True
    clean(head)
    assert head.snapshot() == before


def test_any_part_is_removed_alone_and_only_by_its_owner(head):
    ledger = head.module("host.ledger")
    ledger.hold("monitoring", "mine")
    ledger.write("monitoring", head.path("/etc/rules.yaml"), "rules")
    ledger.own("monitoring", head.path("/var/lib/series"))
    head.write("/var/lib/series/data", "")
    clean(head, "monitoring", "another")
    assert head.read("/etc/rules.yaml")
    clean(head, "monitoring", "mine")
    assert not {"/etc/rules.yaml", "/var/lib/series"} & head.snapshot()
    assert head.docker.starts == [head.serving()]


def test_removing_a_part_stops_the_job_that_is_making_it(head):
    container, request = requests.model(head, env={"ENGINE": "silent"})
    head.start("activate", request, job="switch", container=container.id)
    head.sleep(2)
    clean(head, "model", "model")
    head.sleep(30)
    assert list(head.docker.containers) == ["theirs"]


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize(
    "pattern",
    [
        "etc/trtllm-deploy/ledger.json",
        "etc/trtllm-deploy/current",
        "etc/trtllm-deploy/limits.json",
        "etc/trtllm-deploy/releases/*/*",
        "etc/trtllm-deploy/containers/*/container.json",
        "**/status.json",
    ],
)
def test_a_damaged_file_is_drift_that_up_repairs_and_cleanup_survives(
    head, before, pattern, damage
):
    def spoil():
        head.sleep(2)  # for the supervisor to finish writing
        files = list(head.root.glob(pattern))
        assert files
        for file in files:
            file.write_text(damage(file.read_text()))

    spoil()
    assert head.verb("inspect")["findings"]
    head.verb("status")
    head.install(docker_group=True)
    head.deploy()
    assert head.serving()
    assert head.verb("inspect")["findings"] == []
    spoil()
    clean(head)
    assert head.snapshot() == before


def test_uninstall_finds_our_things_without_a_ledger(head, before):
    head.install(docker_group=False)
    for file in head.root.rglob("ledger.json"):
        file.write_text("{")
    with pytest.raises(Failure, match="node uninstall"):
        head.install()
    head.verb("uninstall")
    assert {each for each in head.snapshot() ^ before if "/.cache" not in each} == set()


def test_a_truncated_node_is_installed_again(head):
    program = head.path(paths.NODE).resolve()
    program.write_bytes(program.read_bytes()[:50])
    head.install()
    assert head.verb("status")


def test_old_versions_go_once_no_process_runs_them(head):
    for version in "234":
        head.install(version=version)
    assert versions(head) == 2  # the supervisor's and the newest
    head.deploy(env={"RESTART": "1"})
    head.install(version="5")
    head.run("systemctl", "restart", "trtllm-openai")
    head.install(version="5")
    assert versions(head) == 1


def test_every_version_stays_while_a_process_has_none_open(head):
    head.path(f"/proc/{head.systemd.units['trtllm-openai'].main.pid}/fd/3").unlink()
    head.install(version="2")
    assert versions(head) == 2


def test_a_first_install_that_fails_leaves_nothing(host, before):
    host.fault("run visudo")
    with pytest.raises(Failure, match="visudo"):
        host.install()
    assert host.snapshot() == before


def test_the_cache_stays_with_an_ldap_user_until_the_account_is_removed(host):
    def owner():
        return host.module("host.ledger").read().user

    host.add_user("CORP\\grace", ldap=True)
    host.install(user="CORP\\grace")
    host.install(user="ada")
    assert owner() == "CORP\\grace"
    del host.users["CORP\\grace"]
    with pytest.raises(Failure, match="pulumi up --refresh"):
        host.module("artifacts.cache").home()
    host.install(user="ada")
    assert owner() == "ada"


def test_sudo_with_a_password_needs_only_what_old_sudo_rs_has(host):
    host.sudo_password = "right"
    with pytest.raises(Failure, match="rejects the password"):
        host.install(password="wrong")
    host.install(password="right")
    assert host.read(paths.SUDOERS).startswith("ada ALL=")
    assert host.verb("status")
    with pytest.raises(Failure, match=r"^h100, install: The stack"):  # with no prompt before it
        host.install("trtllm/other", password="right")


def test_a_link_that_is_still_connected_does_not_put_its_key_back(head, before):
    far_end, kinds = head.module("serving.links.far_end"), head.module("lifecycle.kinds")
    head.verb("link-admit", protocol.Admit("first", "ssh-ed25519 AAAA"))
    uninstall = kinds.systemd.uninstall

    def and_the_link_sees_a_port_go(unit):
        uninstall(unit)
        far_end._permit([])

    with mock.patch.object(kinds.systemd, "uninstall", and_the_link_sees_a_port_go):
        clean(head)
    assert head.snapshot() == before
