"""HAProxy's configuration, as a pure function of the gateway's routes and keys.

A request passes the main process once or twice. A small one is read and routed at once. A large
one goes to the `reader` process, and an agent's to the adapter and then the reader, and comes back
on another socket with what was read in `x-gateway-` headers.

File names are relative to the gateway's folder. Users' text is either limited by `settings` to
characters that need no quoting, or goes through `shlex.quote`, whose quoting HAProxy shares.
"""

from collections.abc import Sequence
from importlib import resources

from ....protocol.gateway import Gateway, Grant
from . import frontend, reader

READER_FILES = ("reader.cfg", "json.lua", "request.lua", "waiting.lua")
_SCRIPTS = (*READER_FILES[1:], "usage.lua")


def files(gateway: Gateway, keys: Sequence[Grant]) -> dict[str, str]:
    """The text of each file. The reader needs a reload only when one of `READER_FILES` changes."""
    scripts = {name: (resources.files(__name__) / name).read_text("utf-8") for name in _SCRIPTS}
    return {"haproxy.cfg": frontend.config(gateway, keys), "reader.cfg": reader.CONFIG, **scripts}
