"""selftest's checks that ask the hosts: whether each replica serves, and how its ranks talk."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import yaml

from ...inference.model_checks import Features, Outcome
from ...node import protocol
from ...node.protocol.errors import Failure
from ...ssh import remote_node
from ..deployment import RESTING, Deployment, Replica


@dataclass(frozen=True)
class Running:
    """One replica, as its first host describes it."""

    replica: Replica
    engine: protocol.Engine | None
    problem: str = ""  # why there is no `engine`

    @property
    def host(self) -> str:
        return self.replica.hosts[0]

    @property
    def serves(self) -> bool:
        return bool(self.engine and self.engine.phase == "serving")

    @property
    def rests(self) -> bool:
        return bool(self.replica.on_demand and self.engine and self.engine.phase in RESTING)


def read(deployment: Deployment, replicas: Sequence[Replica]) -> dict[str, list[Running]]:
    """The replicas, by the name that clients ask for."""
    heads = list({each.hosts[0] for each in replicas})
    with ThreadPoolExecutor(len(heads)) as pool:
        asked = {host: pool.submit(_engines, deployment, host) for host in heads}
    models: dict[str, list[Running]] = {}
    for replica in replicas:
        host = replica.hosts[0]
        try:
            engine, problem = asked[host].result().get(replica.slot), f"{host} does not run it."
        except Failure as error:
            engine, problem = None, str(error)
        models.setdefault(replica.name, []).append(Running(replica, engine, problem))
    return models


def _engines(deployment: Deployment, host: str) -> dict[str, protocol.Engine]:
    with deployment.session(host) as session:
        return protocol.decode(dict[str, protocol.Engine], remote_node.call(session, "engines"))


def features(replicas: Sequence[Running]) -> Features:
    able = replicas[0].replica.capabilities
    engines = [each.engine for each in replicas if each.engine]
    options = (engines and yaml.safe_load(engines[0].server.options)) or {}
    return Features(
        tool_parser=able.tools,
        reasoning_parser=able.reasoning,
        guided_decoding=bool(options.get("guided_decoding_backend")),
        speculation=bool(options.get("speculative_config")),
        prompt_length=able.prompt_length,
        embeds=able.task == "embed",
        on_demand=replicas[0].replica.on_demand,
    )


def serving(replicas: Sequence[Running]) -> Outcome:
    """The gateway hides a replica that is down, so requests alone would not find it."""
    if all(each.serves or each.rests for each in replicas):
        states = (f"{'Serving' if each.serves else 'Asleep'} on {each.host}." for each in replicas)
        return Outcome("pass", " ".join(states))
    causes = [
        f"On {each.host} it is in the phase {each.engine.phase}." if each.engine else each.problem
        for each in replicas
        if not (each.serves or each.rests)
    ]
    remedy = "If it is loading, wait. Otherwise `trtllm-deploy status` shows its last failure."
    return Outcome("fail", " ".join(causes), remedy)


def rdma(replicas: Sequence[Running]) -> Outcome:
    engines = [each.engine for each in replicas if each.engine and each.engine.container.peers]
    networks = sorted({name for each in engines for name in each.networks})
    if not engines:
        return Outcome("skip", "No replica that answers spans several hosts.")
    if "Socket" in networks:
        return Outcome(
            "fail",
            "NCCL uses TCP sockets between the hosts, which is much slower than RDMA.",
            "Check `ibdev2netdev` and /dev/infiniband on each host, and keep NCCL_IB_DISABLE out "
            "of `env`. Then restart the model: NCCL chooses when it starts.",
        )
    if not all(each.networks for each in engines):
        return Outcome(
            "skip",
            "The journal does not say what NCCL has used since the last start.",
            "Keep NCCL_DEBUG out of `env`, and run this soon after a start.",
        )
    return Outcome("pass", f"NCCL uses {', '.join(networks)}, and no sockets.")
