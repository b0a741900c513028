"""Three Sparks: a ring with addresses that were set by hand, and then three replicas apart."""

import json
import time

import yaml

from lab import deployed, images, nas, team
from lab.hub import Hub
from lab.observe import CACHE, chat, ranks, recovers

BY_HAND = {
    "spark-b": {"enp1s0f1np1": "192.168.100.10/24", "enP2p1s0f1np1": "192.168.101.10/24"},
    "spark-c": {"enp1s0f0np0": "192.168.100.11/24", "enP2p1s0f0np0": "192.168.101.11/24"},
}
# NetworkManager tries DHCP on the port, and clears the port when that times out.
ADD = """
nmcli --wait 0 device connect "$1"
until nmcli -g GENERAL.STATE device show "$1" | grep -q ^70; do sleep 0.1; done
ip address add "$2" dev "$1"
"""


def addresses(host):
    lines = map(str.split, host.ssh("ip -4 -oneline address").stdout.splitlines())
    return {words[1]: words[3] for words in lines if "np" in words[1]}


def fabric(lab):
    done = lab.run("trtllm-deploy", "fabric", "--stack", "ring", "--json", check=False)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_a_ring_serves_is_measured_survives_a_reboot_and_is_undone(lab, journey):
    ring = journey(deployed.begin, "ring")
    a, b, c = ring.hosts
    ring.stack.configure(ring=None)  # the cables alone have to show it
    for host, ports in BY_HAND.items():
        for port, address in ports.items():
            lab[host].ssh(ADD, port, address)
    ring.stack.up()
    assert chat(a)
    assert a.starts()[-1]["ranks"] == 3
    given = [addresses(host) for host in ring.hosts]
    assert len({each for own in given for each in own.values()}) == 12
    for host in (b, c):
        assert BY_HAND[host.name].items() <= addresses(host).items()
        ours = yaml.safe_load(host.path("/etc/netplan/60-trtllm-deploy.yaml").read_text())
        assert len(ours["network"]["ethernets"]) == 4
        assert "getting IP configuration" not in host.ssh("nmcli device").stdout
    for host in ring.hosts:
        env = host.ssh(f"tr '\\0' '\\n' </proc/{ranks(host)[0]}/environ").stdout.splitlines()
        assert {"NCCL_IB_SUBNET_AWARE_ROUTING=1", "NCCL_SOCKET_IFNAME=enP7s7"} <= set(env)
        assert [each.count("roce") for each in env if each.startswith("NCCL_IB_HCA=")] == [4]

    b.fault("nccl-socket")
    recovers(a, b.reboot, within=120)
    assert [addresses(host) for host in ring.hosts] == given

    a.fault("slow-fabric")
    c.fault("no-rdma")
    status, report = fabric(lab)
    assert (status, len(report["links"])) == (3, 12)
    for link in report["links"]:
        assert (link["port_gbits"], link["expected_gbits"]) == (200, 100)
        if c.name in (link["source"], link["target"]):
            assert (link["transport"], link["verdict"]) == ("tcp", "slow"), link
            assert link["gbits"] > 0
        elif link["source"] == a.name:
            assert (link["gbits"], link["verdict"]) == (13.2, "slow")
            assert "Reboot spark-a" in link["advice"]
        else:
            assert (link["transport"], link["verdict"]) == ("rdma", "ok")
    assert "fallen back to TCP sockets" in report["warnings"][0]

    c.clear()
    ring.stack.destroy()
    assert [ring.left_behind(host) for host in ring.hosts] == [frozenset()] * 3


def test_three_heads_download_once_onto_a_nas_and_another_disk(lab, journey):
    a, b, c = hosts = journey(deployed.begin, "ring").hosts
    stack, model = lab.stack("team"), "nvidia/Qwen3-8B-FP8"
    places = ["spark-a", "spark-b", {"name": "spark-c", "cacheDir": "/mnt/disk"}]
    entry = {"name": "chat", "model": model, "replicas": 3}
    stack.configure(hosts=places, models=[entry], cacheDir="/mnt/nas/hf", purgeOnDestroy=True)
    stack.secret("apiKey", team.KEY)
    nas.mount(a, "/mnt/nas")
    b.ssh("mkdir /mnt/nas")
    c.ssh(f"mkdir /mnt/disk; mount -t tmpfs -o ro disk /mnt/disk; mkdir -p {CACHE}")
    c.ssh(f"echo hf_the_users_own >{CACHE}/token")
    lab.internet.restart_hub()
    errors = stack.failed_up("--continue-on-error")
    assert "`cacheDir` is /mnt/nas/hf, and no disk is mounted there" in errors
    assert "/mnt/disk is read-only" in errors
    assert b.ssh("ls -A /mnt/nas").stdout == ""

    nas.mount(b, "/mnt/nas")
    c.ssh("mount -o remount,rw /mnt/disk")
    before, since = lab.internet.uplink_bytes(), f"@{time.time():.0f}"
    stack.up()
    shards = sum(each.size for each in Hub().snapshot(model)[1].values() if each.noise)

    def downloaded():
        return sum(each["sent"] for each in lab.internet.hub_requests() if "xet" in each["path"])

    image = sum(
        each.path.stat().st_size for each in images.tensorrt_llm("1.3.0rc12", lean=True).layers
    )
    assert downloaded() == shards
    assert lab.internet.uplink_bytes() - before < shards + 1.5 * image
    journals = [host.ssh('journalctl -t sudo --since "$1"', since).stdout for host in (b, c)]
    assert ["write-weights" in each for each in journals] == [False, True]
    assert lab.run("trtllm-deploy", "status", "--stack", "team").ok
    seen = c.ssh("docker exec $(docker ps -q) find /root/.cache/huggingface -maxdepth 2").stdout
    assert seen.split()[2:] == ["/root/.cache/huggingface/hub/models--nvidia--Qwen3-8B-FP8"]

    starts = [len(host.starts()) for host in hosts]
    stack.configure(hosts=[*places[:2], {"name": "spark-c", "cacheDir": "/mnt/nas/hf"}])
    nas.mount(c, "/mnt/nas")
    stack.up()
    assert (downloaded(), [len(host.starts()) for host in hosts]) == (shards, starts)
    stored = json.loads(lab.run("trtllm-deploy", "gc", "--stack", "team", "--json").stdout)["hosts"]
    assert {e["state"] for host in stored for e in host["stored"] if model in e["name"]} == {
        "in use"
    }

    stack.destroy()
    assert (list(nas.FOLDER.rglob("*.*")), c.ssh("find /mnt/disk -type f").stdout) == ([], "")
