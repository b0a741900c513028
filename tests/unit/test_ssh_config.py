"""Destinations and known host keys, as the real OpenSSH reads them. Nothing dials."""

import dataclasses
import subprocess

import pytest

from trtllm_deploy.node.protocol.errors import Failure
from trtllm_deploy.ssh import host_keys, ssh_config
from trtllm_deploy.ssh.ssh_config import Hop, Login

SPARK = "Host spark\n HostName 192.0.2.1\n User ada\n Port 2200\n"
BASTION = "Host bastion\n HostName 192.0.2.9\n User bob\n"
KEY, OTHER_KEY = (f"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI{letter * 43}" for letter in "AB")
PINNED = Login("a", Hop("spark", "192.0.2.1", 2200, "ada", KEY), machine="m1")


@pytest.fixture(autouse=True)
def configure(ssh_folder):
    return (ssh_folder / "config").write_text


@pytest.mark.parametrize(
    ("target", "leads_to"),
    [
        ("spark", ("192.0.2.1", 2200, "ada")),
        ("Ubuntu@spark:22", ("192.0.2.1", 22, "Ubuntu")),
        ("eve@192.0.2.7", ("192.0.2.7", 22, "eve")),
        ("eve@[2001:db8::1]:2222", ("2001:db8::1", 2222, "eve")),
    ],
)
def test_what_is_typed_wins_over_an_included_alias(configure, ssh_folder, target, leads_to):
    (ssh_folder / "more").write_text(SPARK)
    configure(f"Include {ssh_folder}/more\n")
    assert ssh_config.resolve("a", target) == Login("a", Hop(target, *leads_to))


@pytest.mark.parametrize(
    ("jump", "leads_to"),
    [
        ("bastion", ("192.0.2.9", 22, "bob")),
        ("eve@192.0.2.8:2222", ("192.0.2.8", 2222, "eve")),
        ("eve@[2001:db8::9]:2222", ("2001:db8::9", 2222, "eve")),
    ],
)
def test_one_jump_host_is_resolved_too(configure, jump, leads_to):
    configure(f"{SPARK} ProxyJump {jump}\n{BASTION}")
    (hop,) = ssh_config.resolve("a", "spark").jumps
    assert (hop.address, hop.port, hop.user) == leads_to


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (f"{SPARK} ProxyJump one\nHost one\n ProxyJump spark\n", "through itself"),
        ("Hots spark\n", "cannot read its configuration.*hots"),
    ],
)
def test_a_broken_configuration_is_refused(configure, config, said):
    configure(config)
    with pytest.raises(Failure, match=said):
        ssh_config.resolve("a", "spark")


@pytest.mark.parametrize("target", ["", "-v", "two words", "spark:port", "spark:99999"])
def test_a_malformed_destination_never_reaches_ssh(target):
    with pytest.raises(Failure, match="is no SSH destination"):
        ssh_config.arguments(target)


def test_a_teammate_without_the_alias_uses_the_stored_address():
    assert ssh_config.resolve("a", "spark", PINNED) == PINNED


def test_a_proxy_in_place_of_an_address_is_no_missing_alias(configure):
    configure("Host spark\n ProxyCommand tunnel %h\n")
    assert ssh_config.resolve("a", "spark", PINNED).host.address == "spark"


def test_a_new_address_keeps_the_pinned_key(configure):
    configure(SPARK.replace("192.0.2.1", "192.0.2.2"))
    moved = dataclasses.replace(PINNED.host, address="192.0.2.2")
    assert ssh_config.resolve("a", "spark", PINNED) == dataclasses.replace(PINNED, host=moved)


def test_key_files_may_have_spaces_and_tokens_and_may_be_missing(configure, ssh_folder):
    key = ssh_folder / "NVIDIA Sync ada@192.0.2.1"
    key.touch()
    configure(
        f'{SPARK} IdentityFile {ssh_folder}/gone\n IdentityFile "{ssh_folder}/NVIDIA Sync %r@%h"\n'
    )
    assert ssh_config.identity_files("spark") == [key]


def test_known_hosts_is_searched_by_address_and_port_even_when_hashed(configure, ssh_folder):
    configure(SPARK)
    file = ssh_folder / "known_hosts"
    file.write_text(f"192.0.2.1 {OTHER_KEY}\n[192.0.2.1]:2200 {KEY} a comment\n")
    subprocess.run(["ssh-keygen", "-Hf", file], check=True, capture_output=True)
    assert host_keys.known(PINNED.host) == [KEY]


@pytest.mark.parametrize(
    ("keys", "superseded"),
    [([], False), ([KEY], False), ([OTHER_KEY, KEY], False), ([OTHER_KEY], True)],
)
def test_a_pin_gives_way_only_to_a_key_that_the_user_accepted(
    configure, ssh_folder, keys, superseded
):
    configure(f"{SPARK} HostKeyAlias mine\n")
    (ssh_folder / "known_hosts").write_text("".join(f"mine {key}\n" for key in keys))
    assert host_keys.superseded(PINNED.host) == superseded
