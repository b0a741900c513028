"""HAProxy's configuration, as a pure function of the gateway's routes and keys.

A request passes the main process once or twice. A small one is read and routed at once. A large
one goes to the `reader` process, and an agent's to the adapter and then the reader, and comes back
on another socket. A client can neither send nor see the `x-gateway-` headers that go with it:

| On a request | Says |
|---|---|
| model, previous, bytes | The body's `model` and `previous_response_id`, and its size |
| conversation, follows | A hash of its opening messages, and that the model has had a turn |
| insert-at, unasked | Where to ask for usage in the body, and what to take out of the answer |
| holder | Which replica stored the response that it refers to |
| waiting | That it waits for a sleeping model, and since when |
| key, own-messages | For the adapter: the key's label, and the models that have /v1/messages |
| route | From the adapter: what the client called |

On an answer, `holder` names its replica, `context` is its model's context length, and `unrouted`
means that the adapter gave it by itself.

File names are relative to the gateway's folder. Users' text is either limited by `settings` to
characters that need no quoting, or goes through `shlex.quote`, whose quoting HAProxy shares.
"""

from collections.abc import Sequence
from importlib import resources

from ....protocol.gateway import Gateway, Grant
from . import frontend, reader

READER_FILES = ("reader.cfg", "json.lua", "request.lua", "usage.lua", "waiting.lua")
_SCRIPTS = READER_FILES[1:]


def files(gateway: Gateway, keys: Sequence[Grant]) -> dict[str, str]:
    """The text of each file. The reader needs a reload only when one of `READER_FILES` changes."""
    scripts = {name: (resources.files(__name__) / name).read_text("utf-8") for name in _SCRIPTS}
    return {"haproxy.cfg": frontend.config(gateway, keys), "reader.cfg": reader.CONFIG, **scripts}
