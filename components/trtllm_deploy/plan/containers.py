"""How each host runs the engine's container."""

import dataclasses
from collections.abc import Mapping, Sequence

from ..node import protocol
from ..node.protocol import paths
from ..node.protocol.paths import Inside
from ..settings import Mount
from . import transport
from .placement import Placed

EVERYWHERE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_CACHE": Inside.HUB,
    "TRTLLM_NO_USAGE_STATS": "1",
    "TRITON_PTXAS_PATH": "/usr/local/cuda/bin/ptxas",  # Triton's own is too old for GB10
    "HF_MODULES_CACHE": f"{Inside.COMPILED}/modules",
    "TRITON_CACHE_DIR": f"{Inside.COMPILED}/triton",
    "TORCHINDUCTOR_CACHE_DIR": f"{Inside.COMPILED}/inductor",
    "CUDA_CACHE_PATH": f"{Inside.COMPILED}/cuda",
    "FLASHINFER_WORKSPACE_BASE": Inside.COMPILED,
}


@dataclasses.dataclass(frozen=True)
class Wanted:
    image: str
    fingerprint: str
    env: Mapping[str, str]
    mounts: Sequence[Mount]
    model: protocol.Weights
    draft: protocol.Weights | None
    port: int
    ranks: int
    is_open: bool
    slot: str = ""
    gpus: Sequence[int] = ()
    memory_share: int = 0
    pinned: bool = False  # whether it is to see those GPUs alone


def wanted(
    placed: Placed,
    fingerprint: str,
    model: protocol.Weights,
    draft: protocol.Weights | None,
    *,
    is_open: bool,
) -> Wanted:
    entry = placed.entry
    return Wanted(
        image=entry.image or "",
        fingerprint=fingerprint,
        env=entry.env,
        mounts=entry.mounts,
        model=model,
        draft=draft,
        port=entry.serve.port,
        ranks=entry.serve.ranks,
        is_open=is_open,
        slot=placed.slot,
        gpus=placed.gpus,
        memory_share=entry.memory_share,
        pinned=bool(placed.pinned_gpus),
    )


def containers(wanted: Wanted, members: Sequence[protocol.Peer]) -> list[protocol.Container]:
    """A container for each host of the group, or a single one if there is no group."""
    if members:
        made = [_member(wanted, members, each) for each in members]
    else:
        # On a bridge network, sockets in TIME_WAIT end with the container and cannot hold the port.
        publish = f"{'0.0.0.0' if wanted.is_open else '127.0.0.1'}:{wanted.port}:{wanted.port}"
        name = protocol.Slot(wanted.slot).container(group=False)
        made = [_container(wanted, name, ["--network", protocol.NETWORK, "--publish", publish], {})]
    identity = protocol.digest(made)
    return [dataclasses.replace(each, id=identity) for each in made]


def _container(
    wanted: Wanted, name: str, network: list[str], env: dict[str, str]
) -> protocol.Container:
    if wanted.model.harmony:
        env = env | {
            "TIKTOKEN_ENCODINGS_BASE": f"{Inside.CACHE}/{paths.VOCABULARY.partition('/')[0]}"
        }
    if wanted.pinned:  # in this order, CUDA numbers the GPUs as nvidia-smi does
        visible = ",".join(map(str, wanted.gpus))
        env = env | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible}
    folders = [each.model for each in (wanted.model, wanted.draft) if each and not each.commit]
    mounts = [*wanted.mounts, *(Mount(source=each, target=each) for each in dict.fromkeys(folders))]
    arguments = ["--init", "--gpus", "all", "--ipc", "host", *network, "--log-driver", "local"]
    arguments += ["--ulimit", "memlock=-1", "--ulimit", "stack=67108864"]
    arguments += [
        f"--env={key}={value}" for key, value in {**EVERYWHERE, **env, **wanted.env}.items()
    ]
    arguments += [f"--volume={m.source}:{m.target}:{'ro' if m.read_only else 'rw'}" for m in mounts]
    return protocol.Container(
        id="",
        name=name,
        image=protocol.local_name(wanted.image),
        fingerprint=wanted.fingerprint,
        arguments=arguments,
        model=wanted.model,
        draft=wanted.draft,
        mounts=[each.source for each in mounts],
        slot=wanted.slot,
        gpus=list(wanted.gpus),
        memory_share=wanted.memory_share,
    )


def _member(
    wanted: Wanted, members: Sequence[protocol.Peer], own: protocol.Peer
) -> protocol.Container:
    slots, ports = wanted.ranks // len(members), ",".join(own.tcp_ports)
    name = protocol.Slot(wanted.slot).container(group=True)
    env = {
        # A rank inherits these from its own host's container, so the names may differ by host.
        "UCX_NET_DEVICES": ports,
        "NCCL_SOCKET_IFNAME": ports,
        "NCCL_DEBUG": "INFO",  # to learn whether it fell back to sockets
        "NCCL_DEBUG_SUBSYS": "INIT,NET",
        "CPATH": "/usr/local/cuda/include",
        "OMPI_MCA_orte_default_hostfile": Inside.HOSTFILE,
        "OMPI_MCA_rmaps_ppr_n_pernode": str(slots),
        "TRTLLM_DEPLOY_CONTAINER": name,
        **transport.mpi_env(members),
        **transport.nccl_env(own),
    }
    return dataclasses.replace(
        _container(wanted, name, ["--network", "host"], env),
        hostfile="".join(f"{each.address} slots={slots}\n" for each in members),
        peers=[each.address for each in members[1:]] if own is members[0] else [],
    )
