"""The gateway: HAProxy in containers, and a unit that keeps it in step with the replicas.

Each restarts by itself, apart from the models. `change` has the verbs.
"""

from ...protocol import paths

# HAProxy's working folder, with its configuration, certificate and sockets. For root only.
FOLDER = paths.GATEWAY_DATA / "haproxy"
SOCKET = FOLDER / "health.sock"  # on which the unit answers HAProxy
