"""The ways to break a host. Scripts run on it as root, with the fault's argument as $1.

While a fault lasts, /var/lib/lab/faults/NAME holds its argument, and the stand-ins read that.
As NAME@PORT, a fault of the engine applies only to the one with that port.
"""

from dataclasses import dataclass

from .network import CONTROLLER


@dataclass(frozen=True)
class Fault:
    summary: str
    inject: str = ""
    clear: str = ""
    default: str = ""


def _firewall(summary: str, *rules: str) -> Fault:
    def script(action: str) -> str:
        return "\n".join(f"iptables {action} {rule} -j DROP" for rule in rules)

    return Fault(summary, script("-I"), script("-D"))


# A rank is the launcher under mpirun, and the server's worker on one node.
RANK = "$(pgrep -of '^[a-z/]*python3 -m engine[.](launch|worker)' || echo No rank is running. >&2)"
SESSIONS = f"$(ss -Htnp 'sport = :22 and dst {CONTROLLER}' | grep -oP 'pid=\\K[0-9]+' | sort -u)"
SSHD = f"$(systemctl show --value -p MainPID ssh) {SESSIONS}"
HOOK = "/usr/bin/nvidia-container-runtime-hook"
CACHE = "/home/$LOGIN/.cache/huggingface"
MTU = 'for port in /sys/class/net/en*np?; do ip link set "${port##*/}" mtu %s; done'
MEMINFO = "nvidia-smi --lab-update-meminfo"

FAULTS = {
    "slow-load": Fault("the engine takes ARG seconds to load, and keeps logging", default="30"),
    "silent-start": Fault("the engine stops logging while it loads, for ever"),
    "fail-start": Fault("this host's rank prints ARG and exits", default="RuntimeError: lab"),
    "worker-error": Fault(
        "this host's rank logs ARG as its exception, and the group hangs",
        default="RuntimeError: lab",
    ),
    "log": Fault("the engine prints ARG, and goes on"),
    "zombie": Fault("HTTP lives on with no generation: hang, empty, 400 or 503", default="hang"),
    "busy": Fault("each request queues for ARG seconds", default="30"),
    "long-prefill": Fault("one iteration takes ARG seconds, with the GPU at work", default="30"),
    "gpu-spin": Fault("the GPU shows full use whatever happens, as in a hung collective"),
    "low-clock": Fault("the GPU's clock stays at ARG MHz under load", default="700"),
    "script": Fault("the model says and calls what the JSON in ARG lists", default="[]"),
    "record": Fault("the engine notes each request's body in bodies.jsonl"),
    "tokenizer-by-id": Fault("a large vocabulary loads offline by its id, as old releases need"),
    "slow-stream": Fault("each token after the first takes ARG seconds", default="1"),
    "cut-stream": Fault("the engine closes each stream after its first token"),
    "garbage": Fault("every answer is a row of exclamation marks"),
    "prefill-oom": Fault("a prompt of over 500 tokens runs out of GPU memory"),
    "unguided": Fault("guided decoding constrains nothing"),
    "bad-draft": Fault("no draft token is accepted"),
    "p2p-hang": Fault("collectives between this host's GPUs hang, unless NCCL_P2P_DISABLE=1"),
    "nccl-socket": Fault("NCCL falls back to sockets"),
    "kill-rank": Fault("this host's rank dies", f"kill -KILL {RANK}"),
    "freeze-rank": Fault("this host's rank freezes", f"kill -STOP {RANK}", f"kill -CONT {RANK}"),
    "kill-dockerd": Fault("dockerd dies", "systemctl kill --kill-whom=main -s KILL docker"),
    "cut-fabric": Fault("the fabric cable is out, also after a reboot"),
    "slow-fabric": Fault("perftest finds that this host sends at ARG Gbit/s", default="13.23"),
    "block-fabric": _firewall(
        "the fabric passes ping but no TCP", "INPUT -p tcp -i enp+", "INPUT -p tcp -i enP2+"
    ),
    "mtu": Fault("the fabric's MTU is ARG", MTU % '"$1"', MTU % 1500, "9000"),
    "no-rdma": Fault(
        "/dev/infiniband is missing",
        "rm -r /dev/infiniband",
        "systemd-tmpfiles --create infiniband.conf",
    ),
    "freeze-sshd": Fault(
        "sshd accepts and never answers", f"kill -STOP {SSHD}", f"kill -CONT {SSHD}"
    ),
    "reset-ssh": Fault(
        "the controller's SSH connections drop", f"echo {SESSIONS} | xargs -r kill -KILL"
    ),
    "silent": _firewall("every packet is dropped", "INPUT -i en+", "OUTPUT -o en+"),
    "behind-jump": _firewall("only other hosts reach this one", f"INPUT -s {CONTROLLER}"),
    "driver-mismatch": Fault("the driver was updated with no reboot"),
    "cuda-uninitialised": Fault("nvidia-smi looks healthy, and cuInit fails"),
    "no-toolkit": Fault(
        "the container toolkit is missing (restarts Docker)",
        f"mv {HOOK} /usr/lib/lab/hook; systemctl reset-failed docker; systemctl restart docker",
        f"mv /usr/lib/lab/hook {HOOK}; systemctl reset-failed docker; systemctl restart docker",
    ),
    "gpu-process": Fault(
        "another process holds ARG MiB of the first GPU",
        "systemd-run -q -u ollama -p Type=exec bash -c 'exec -a /usr/local/bin/ollama sleep inf'",
        "systemctl stop ollama",
        "60000",
    ),
    "low-memory": Fault(
        "only ARG GiB of memory is available",
        f"echo $1 >/var/lib/lab/faults/low-memory; {MEMINFO}",
        MEMINFO,
        "8",
    ),
    "small-disk": Fault(
        "the model cache is an empty disk of size ARG",
        f'runuser -u "$LOGIN" -- mkdir -p "{CACHE}"\n'
        f'mount -t tmpfs -o "size=$1,mode=755,uid=$(id -u "$LOGIN")" small "{CACHE}"',
        f'umount --lazy "{CACHE}"',
        "64k",
    ),
}
