"""Large weights on a deployed pair: their download and copy, and the memory used."""

import functools
import json

from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol import paths

from ..core import Lab
from ..hub import TAGGED, Hub
from ..internet import REPOSITORY as IMAGES
from ..observe import CACHE
from ..system import LabError, wait_until, write
from . import measure
from .measure import Reading

NODE = "/usr/local/lib/trtllm-deploy/node"
PEER, PORT = "192.168.200.13", 5201
FILES, FILE_MIB, RUNS = 2, 3000, 3
REPOSITORY = f"{CACHE}/hub/models--bench--large"
COMMIT = "0" * 40
SNAPSHOT = f"{REPOSITORY}/snapshots/{COMMIT}"
MAKE = f"""set -e; mkdir -p {SNAPSHOT}; cd {SNAPSHOT}; echo {{}} >config.json
for n in $(seq {FILES}); do head -c {FILE_MIB}M /dev/urandom >model-$n.safetensors; done; sync"""
# The same files, from disk to disk, with no encryption and no checksum.
SEND = f"""
import glob, socket
with socket.create_connection(("{PEER}", {PORT})) as link:
    for name in glob.glob("*.safetensors"):
        link.sendfile(open(name, "rb"))
    link.shutdown(socket.SHUT_WR)
    link.recv(1)
"""
RECEIVE = f"""
import socket
link, buffer = socket.create_server(("{PEER}", {PORT})).accept()[0], memoryview(bytearray(1 << 20))
with open("received", "wb", 0) as file:
    while count := link.recv_into(buffer):
        file.write(buffer[:count])
"""
# The same files over SSH alone, with its fastest cipher, in one login or in one for each file.
KEY = "/root/bench-key"
BY_SSH = f"""cd {SNAPSHOT}
to() {{ ssh -i {KEY} -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -oLogLevel=error \\
  -c aes128-gcm@openssh.com root@{PEER} "cat >$1/$2"; }}
if [ "$2" = 1 ]; then cat *.safetensors | to "$1" all
else for each in *.safetensors; do to "$1" $each <$each & done; wait; fi"""
ONE_FILE = "lab/One-Large-File"
PEAK_MB = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
"""


def copy(lab: Lab, baseline: str) -> Reading:
    """Against `tcp`, or the faster way of `ssh`."""
    raw = _copies(lab)
    return Reading(raw["copy_s"] / raw[f"{baseline}_s"], raw)


def _fetch(model: str, revision: str = "main", peers: tuple[str, ...] = ()) -> str:
    source = {"model": model, "revision": revision}
    return json.dumps({"source": source, "image": "", "hub": {}, "peers": peers})


@functools.cache
def _copies(lab: Lab) -> dict[str, float]:
    head, peer = lab.hosts
    size = FILES * FILE_MIB << 20
    request = _fetch("bench/large", COMMIT, (PEER,))

    def arrived(seconds: float) -> float:
        found = peer.ssh(f"du -sb {REPOSITORY} | cut -f1; rm -r {REPOSITORY}; sync").stdout
        if int(found) < size:
            raise LabError(f"Only {found.strip()} of {size} bytes arrived")
        return seconds

    def ours() -> float:
        return arrived(measure.timed(lambda: head.ssh(f"{NODE} fetch", stdin=request, timeout=900)))

    def by_ssh(logins: int) -> float:
        folder = peer.ssh(f"mkdir {REPOSITORY}; echo {REPOSITORY}").stdout.strip()
        return arrived(measure.timed(lambda: head.ssh(BY_SSH, folder, str(logins), timeout=900)))

    def plain() -> float:
        start = f'mkdir {REPOSITORY} && systemd-run -q -G -p WorkingDirectory={REPOSITORY} "$@"'
        peer.ssh(start, "python3", "-c", RECEIVE)
        wait_until(lambda: peer.ssh(f"ss -Htln sport = :{PORT}").stdout, "the receiver")
        send = f'cd {SNAPSHOT} && python3 -c "$1"'
        return arrived(measure.timed(lambda: head.ssh(send, SEND, timeout=900)))

    head.ssh(MAKE, timeout=900)
    files = {f"model-{n + 1}.safetensors": FILE_MIB << 20 for n in range(FILES)}
    listed = protocol.Manifest("bench/large", COMMIT, files | {"config.json": 3})
    pin = f"{paths.MANIFESTS}/models--bench--large/{protocol.digest(COMMIT)}.json"
    write(head.path(pin), protocol.encode(listed))
    public = head.ssh(f"ssh-keygen -q -t ed25519 -N '' -f {KEY}; cat {KEY}.pub").stdout
    peer.ssh("mkdir -p /root/.ssh; cat >/root/.ssh/authorized_keys", stdin=public)
    raw = measure.medians(
        RUNS, copy_s=ours, tcp_s=plain, ssh_1_s=lambda: by_ssh(1), ssh_2_s=lambda: by_ssh(FILES)
    )
    head.ssh(f"rm -r {REPOSITORY} {KEY}*")
    peer.ssh("rm /root/.ssh/authorized_keys")
    raw["ssh_s"] = min(raw["ssh_1_s"], raw["ssh_2_s"])
    return raw | {
        f"{name}_mb_per_s": size / 1e6 / raw[f"{name}_s"] for name in ("copy", "tcp", "ssh")
    }


def one_file(lab: Lab, seconds: float) -> Reading:
    """A model of one file, from a hub that gives each connection a quarter of the uplink."""
    head, size = lab["spark-a"], Hub().snapshot(ONE_FILE)[1]["model.safetensors"].size
    folder = f"{CACHE}/hub/models--{ONE_FILE.replace('/', '--')}"
    slow = {"match": "xet-bridge|xorbs", "kind": "slow", "amount": int(size / seconds / 4)}

    def timed(script: str, stdin: str = "") -> float:
        taken = measure.timed(lambda: head.ssh(script, stdin=stdin, timeout=10 * seconds))
        if (found := int(head.ssh(f"du -sb {folder} | cut -f1; rm -r {folder}").stdout)) < size:
            raise LabError(f"Only {found} of {size} bytes arrived")
        return taken

    hub = "https://huggingface.co"
    head.ssh('curl -sSf "$1"', f"{hub}/api/models/{ONE_FILE}?blobs=true")  # it hashes the file now
    head.ssh('curl -sSf -d "$1" "$2"', json.dumps(slow | {"times": 10**9}), f"{hub}/lab/trouble")
    lab.internet.throttle(size * 8 / 1e6 / seconds)
    container = (
        f"--rm --network host -v {CACHE}:/root/.cache/huggingface nvcr.io/{IMAGES}:1.3.0rc12"
    )
    raw = {
        "ours_s": timed(f"{NODE} fetch", _fetch(ONE_FILE)),
        "hf_download_s": timed(f"docker run {container} hf download {ONE_FILE}"),
        "uplink_s": seconds,
    }
    lab.internet.restore()
    lab.internet.restart_hub()
    return Reading(raw["ours_s"] / seconds, raw)


def memory(lab: Lab) -> Reading:
    """The largest process on the head, while a model is downloaded and sent on."""

    def peak(model: str, shard_bytes: int) -> float:
        lab.internet.restart_hub(shard_bytes)
        head.ssh('curl -sSf "$1"', f"https://huggingface.co/api/models/{model}?blobs=true")
        request = _fetch(model, peers=(PEER,))
        done = head.ssh('python3 -c "$@"', PEAK_MB, NODE, "fetch", stdin=request)
        folder = f"models--{model.replace('/', '--')}"
        for host in lab.hosts:  # with shards of another size, the hub will not have this commit
            host.ssh(f"rm -r {CACHE}/hub/{folder} {paths.MANIFESTS}/{folder}")
        return float(done.stdout)

    head = lab["spark-a"]
    raw = {"small_mb": peak(TAGGED, 64 << 20), "large_mb": peak("nvidia/Qwen3-8B-FP8", 640 << 20)}
    lab.internet.restart_hub()
    return Reading(raw["large_mb"] / raw["small_mb"], raw)
