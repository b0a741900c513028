"""Where things are on a host. Later releases must keep finding them here."""

from pathlib import Path

PROGRAM = Path("/usr/local/lib/trtllm-deploy")
CONFIG = Path("/etc/trtllm-deploy")
STATE = Path("/var/lib/trtllm-deploy")
COMPILED = Path("/var/cache/trtllm-deploy")
RUNTIME = Path("/run/trtllm-deploy")

NODE = PROGRAM / "node"
SUDOERS = Path("/etc/sudoers.d/zz-trtllm-deploy")  # the last matching rule wins
NETPLAN = Path("/etc/netplan/60-trtllm-deploy.yaml")
NEEDRESTART = Path("/etc/needrestart/conf.d/trtllm-deploy.conf")
UNITS = Path("/etc/systemd/system")

LEDGER = CONFIG / "ledger.json"
PEERS = CONFIG / "peers.json"
MPI_LOGIN = CONFIG / "mpi"  # mounted in containers, at the same path
HOST_LOGIN = CONFIG / "copy"  # never mounted
RSH_AGENT = MPI_LOGIN / "rsh"
CONTAINERS = CONFIG / "containers"
STAGED = CONFIG / "staged"
ASSIGNMENT = CONFIG / "assignment.json"  # the slots that the stack wants on this host
RELEASES = CONFIG / "releases"
CURRENT = CONFIG / "current"  # the last release that generated
TRIAL = RUNTIME / "trial"  # the release being tried, which a reboot forgets
LIMITS = CONFIG / "limits.json"
GATEWAY_DATA = STATE / "gateway"
LEDGER_COPY = STATE / "ledger.json"  # read if the ledger is damaged
STATUS = STATE / "status.json"
MANIFESTS = STATE / "models"
JOBS = RUNTIME / "jobs"

VOCABULARY = "harmony/o200k_base.tiktoken"  # inside the Hugging Face cache


class Inside:
    """Where a container sees them."""

    CACHE = "/root/.cache/huggingface"
    MODELS = "/opt/trtllm-deploy"
    HUB = f"{MODELS}/hub"
    MODEL = f"{MODELS}/model"
    DRAFT = f"{MODELS}/draft"
    COMPILED = "/var/cache/trtllm"
    HOSTFILE = "/etc/openmpi-hostfile"
    OPTIONS = "/etc/extra-llm-api-config.yml"
