"""The values in the two guides, and the same facts as read off a running deployment."""

import re
from typing import Any

from .host import Host
from .observe import inspect
from .system import CHECKOUT

Facts = dict[str, object]
PORTS = "enp1s0f1np1,enP2p1s0f1np1"
BOTH: Facts = {
    "--gpus": -1,
    "--rm": True,
    "memlock": -1,
    "stack": 67108864,
    "/root/.cache/huggingface": "rw",
    "--host": "0.0.0.0",
}
H100: Facts = BOTH | {
    "image": "nvcr.io/nvidia/tensorrt-llm/release:1.2.1",
    "--ipc": "host",
    "--publish": "127.0.0.1:8000:8000/tcp",
    "model": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    "--port": "8000",
}
SPARK: Facts = BOTH | {
    "image": "nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc12",
    "--network": "host",
    "/dev/infiniband": "device",
    "/tmp/.ssh": "ro",
    "UCX_NET_DEVICES": PORTS,
    "NCCL_SOCKET_IFNAME": PORTS,
    "OMPI_MCA_btl_tcp_if_include": PORTS,
    "OMPI_MCA_orte_default_hostfile": "/etc/openmpi-hostfile",
    "OMPI_MCA_rmaps_ppr_n_pernode": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "CPATH": "/usr/local/cuda/include",
    "TRITON_PTXAS_PATH": "/usr/local/cuda/bin/ptxas",
    "hostfile": ["192.168.200.12", "192.168.200.13"],
    "enp1s0f1np1": ["192.168.200.12/24", "192.168.200.13/24"],
    "enP2p1s0f1np1": ["192.168.200.14/24", "192.168.200.15/24"],
    "model": "nvidia/Qwen3-235B-A22B-FP4",
    "--backend": "pytorch",
    "--tp_size": "2",
    "--max_num_tokens": "1024",
    "--extra_llm_api_options": "/tmp/extra-llm-api-config.yml",
    "--port": "8355",
    "enable_attention_dp": False,
    "disable_overlap_scheduler": False,
    "enable_autotuner": False,
    "enable_chunked_prefill": False,
    "cuda_graph_config.max_batch_size": 1,
    "speculative_config.decoding_type": "Eagle",
    "speculative_config.max_draft_len": 3,
    "speculative_config.speculative_model_dir": "/opt/Qwen3-235B-A22B-Eagle3/",
    "kv_cache_config.free_gpu_memory_fraction": 0.9,
    "kv_cache_config.enable_block_reuse": False,
}


def container(host: Host, name: str) -> Facts:
    inspected = inspect(host, name)
    config, image = inspected["HostConfig"], inspected["Config"]["Image"]
    inherited = inspect(host, image)["Config"]["Env"] or []
    variables = (each for each in inspected["Config"]["Env"] if each not in inherited)
    published = (config["PortBindings"] or {}).items()
    facts: Facts = {
        "image": image,
        "--gpus": config["DeviceRequests"][0]["Count"],
        "--rm": config["AutoRemove"],
        "--init": config.get("Init"),
        "--ipc": config["IpcMode"] == "host" and "host",
        "--network": config["NetworkMode"] == "host" and "host",
        "--log-driver": config["LogConfig"]["Type"] != "json-file",
        "--publish": " ".join(f"{b[0]['HostIp']}:{b[0]['HostPort']}:{p}" for p, b in published),
        **{each["Name"]: each["Hard"] for each in config["Ulimits"]},
        **{each["PathInContainer"]: "device" for each in config["Devices"] or []},
        **{_any_model(m["Destination"]): "rw" if m["RW"] else "ro" for m in inspected["Mounts"]},
        **dict(each.split("=", 1) for each in variables),
    }
    return {key: value for key, value in facts.items() if value}


def _any_model(path: str) -> str:
    return re.sub("models--.*", "models--*", path)


def server(start: dict[str, Any]) -> Facts:
    model, *flags = start["argv"]
    facts: Facts = {"model": model, **dict(zip(flags[::2], flags[1::2], strict=True))}
    for key, value in start["options"].items():
        nested = isinstance(value, dict)
        facts |= {f"{key}.{k}": v for k, v in value.items()} if nested else {key: value}
    return facts


def fabric(*hosts: Host) -> Facts:
    hostfile = hosts[0].ssh("docker exec trtllm-multinode cat /etc/openmpi-hostfile").stdout
    address = "ip -oneline -4 address show \"$1\" | awk '{print $4}'"
    return {
        "hostfile": [line.split()[0] for line in hostfile.splitlines()],
        **{port: [h.ssh(address, port).stdout.strip() for h in hosts] for port in PORTS.split(",")},
    }


def differences(guide: Facts, found: Facts) -> set[str]:
    return {key for key in guide.keys() | found.keys() if guide.get(key) != found.get(key)}


def listed(page: str) -> set[str]:
    """The names in the first column of the page's table of differences."""
    section = (CHECKOUT / page).read_text().split("## Differences from the guide")[1]
    cells = re.findall(r"^\| (.*?) \|", section.split("\n## ")[0], re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`([^`]+)`", cell)}
