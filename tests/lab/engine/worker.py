"""A rank. Rank 0 takes orders from the HTTP process and passes them to the others over MPI."""

import contextlib
import importlib
import os
import threading
import time
from array import array
from collections.abc import Callable
from typing import Any

from . import channel, host, loading, weights
from .arguments import Arguments
from .host import Fatal, Json, log, say


def _wait(done: Callable[[], object], pause: float = 0.0005) -> None:
    """Poll ever more slowly, because MPI's blocking calls spin a core."""
    while not done():
        time.sleep(pause)
        pause = min(pause * 1.5, 0.02)


class Rank:
    def __init__(self) -> None:
        self.number = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
        self.size = int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
        self.world: Any = self.size > 1 and importlib.import_module("mpi4py.MPI").COMM_WORLD
        threading.Thread(target=_print_injected_lines, daemon=True).start()

    def lead(self, front: channel.Channel | None) -> None:
        with contextlib.suppress(ConnectionError):
            while front:
                order = front.receive()
                self._tell_others(order)
                front.send(self._obey(order))
        self._tell_others(None)

    def follow(self) -> None:
        while True:
            _wait(lambda: self.world.iprobe(source=0))
            if not (order := self.world.recv(source=0)):
                return
            self._obey(order)

    def _tell_others(self, order: Json | None) -> None:
        for other in range(1, self.size):
            _wait(self.world.isend(order, dest=other).Test)

    def _obey(self, order: Json) -> Json:
        """Carry out an order, then all-reduce: `ranks` is how many took part."""
        try:
            result = self._run(order)
        except Fatal as error:
            log(f"Failed to initialize executor on rank {self.number}: {error}", "E")
            if self.number == 0:
                return {"error": str(error)}
            threading.Event().wait()  # only rank 0 can report it, so the whole group hangs
        one, total = array("i", [1]), array("i", [1])
        if self.world:
            _wait(self.world.Iallreduce(one, total).Test)
        return result | {"ranks": total[0]}

    def _least(self, value: int) -> int:
        """The smallest of all ranks' values."""
        own, least = array("q", [value]), array("q", [value])
        if self.world:
            _wait(self.world.Iallreduce(own, least, importlib.import_module("mpi4py.MPI").MIN).Test)
        return least[0]

    def _run(self, order: Json) -> Json:
        if order["do"] == "step":
            return {}
        arguments = Arguments(**order["arguments"])
        host.port = arguments.values["port"]
        if order["do"] == "load":
            return loading.load(
                arguments, order["folder"], order["draft"], self.number, self._least
            )
        folder = weights.resolve(arguments, arguments.model, arguments.values.get("revision"))
        draft = arguments.draft and weights.resolve(arguments, arguments.draft)
        return {"folder": folder, "draft": draft}


def _print_injected_lines() -> None:
    shown = None
    while True:
        if (text := host.fault("log")) and text != shown:
            say(text)
        shown = text
        time.sleep(0.25)


if __name__ == "__main__":  # on one node, trtllm-serve starts its own ranks
    rank = Rank()
    if rank.number == 0:
        rank.lead(channel.to_parent())
    else:
        rank.follow()
