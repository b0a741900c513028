"""Tries an all-reduce between this host's GPUs. On some PCIe hosts it hangs with no error."""

from .. import protocol
from ..artifacts import holds
from ..host import docker, system
from ..protocol.errors import Failure

SECONDS = 30
HUNG = 142  # the shell's status for SIGALRM
# The alarm starts after the slow import, and ends the process even inside a call into NCCL.
PROGRAM = """\
import signal, sys, torch
from torch.cuda import nccl
tensors = [torch.ones(1 << 20, device=f"cuda:{index}") for index in sys.argv[2:]]
signal.alarm(int(sys.argv[1]))
nccl.all_reduce(tensors)
sys.exit(any(each[0].item() != len(tensors) for each in tensors) and "The sum is wrong.")
"""


def all_reduce(request: protocol.AllReduce) -> dict[str, list[str]]:
    """Fails on a hang. Other errors are warnings, since a serving model may leave no memory."""
    # With --init the program is not process 1, which would ignore the alarm.
    options = [
        "--rm",
        "--init",
        "--gpus",
        "all",
        "--ipc",
        "host",
    ]
    options += [f"--env={key}={value}" for key, value in request.env.items()]
    name = f"{protocol.REHEARSAL}-gpu{'-'.join(map(str, request.gpus))}"
    start = docker.run_command(name, *options, "--", request.image)
    arguments = map(str, [SECONDS, *request.gpus])
    with holds.lock(name):
        docker.remove(name)
        done = system.attempt(*start, "python3", "-c", PROGRAM, *arguments, seconds=SECONDS + 120)
        docker.remove(name)
    what = f"An all-reduce between GPUs {', '.join(map(str, request.gpus))}"
    if done.returncode == HUNG:
        raise Failure(
            f"{what} did not end within {SECONDS} s, so the model would hang as it starts.\n"
            "Peer-to-peer copies often fail on PCIe hosts and in VMs. Set NCCL_P2P_DISABLE to 1 "
            "under `env`. To go on regardless, add `smoke` to `skipChecks`."
        )
    error = system.failed(f"{what} could not be tried", done.stdout + done.stderr)
    return {"warnings": [str(error)] if done.returncode else []}
