"""The gateway's second HAProxy process, which reads large request bodies.

HAProxy sees no more of a body than fits one buffer, and a process has one size of buffer. The
main process has small ones, so that a stream is cheap, and so is a client with no key. A change
of keys or routes does not reload this process, so it also remembers which replica holds each
stored response, and holds the requests that wait for a sleeping model.
"""

import shlex

from ....protocol.gateway_api import MAX_BODY, READER_SOCKET
from . import refusals

RETURN_SOCKET, WAITING_SOCKET = "read.sock", "waiting.sock"

LUA = """\
  lua-prepend-path ./?.lua
  lua-load-per-thread request.lua
  lua-load-per-thread usage.lua
  lua-load-per-thread waiting.lua
"""
_ERRORS = "\n  ".join(refusals.OF_HAPROXY)
DEFAULTS = f"""\
defaults
  mode http
  # A client that hangs up cancels its generation.
  option abortonclose
  option http-no-delay
  timeout connect 5s
  timeout client 5m
  timeout server 1h
  timeout http-request 30s
  timeout http-keep-alive 75s
  {_ERRORS}
"""
ASK_FOR_USAGE = (
    "filter lua.usage",
    "http-request set-var(txn.insert_at) req.hdr_val(x-gateway-insert-at)",
    "http-request del-header x-gateway-insert-at",
)
_CREATED = shlex.quote(r'res.body,bytes(0,400),regsub("(?s)^.*?(resp_[\w-]+).*","\1")')
_ASK_FOR_USAGE = "\n  ".join(ASK_FOR_USAGE)

CONFIG = f"""\
global
  nbthread 1
  fd-hard-limit 20000
  tune.bufsize {MAX_BODY + (1 << 17)}
  tune.lua.session-timeout 30s
{LUA}
{DEFAULTS}
listen reader
  bind unix@{READER_SOCKET}
  stick-table type string len 64 size 100k store gpt0
  acl creates path -m str /v1/responses
  acl stored path -m beg /v1/responses/

  http-request wait-for-body time 5m
  http-request set-header x-gateway-bytes %[req.body_len]
  http-request lua.read_request if {{ req.body_len le {MAX_BODY} }}
  {_ASK_FOR_USAGE}

  http-request set-var(req.id) req.fhdr(x-gateway-previous) if creates
  http-request set-var(req.id) path,field(4,/) if stored
  http-request set-header x-gateway-holder %[var(req.id),table_gpt0] if {{ var(req.id),in_table }}

  http-request set-var(txn.creates) bool(true) if creates
  acl created var(txn.creates) -m bool
  http-response wait-for-body time 1h at-least 200 if created {{ status 200 }}
  http-response track-sc0 {_CREATED} if created {{ status 200 }}
  http-response sc-set-gpt0(0) res.hdr_val(x-gateway-holder) if created {{ status 200 }}
  http-response del-header x-gateway-holder

  server main unix@{RETURN_SOCKET} pool-max-conn 0

# Requests wait here for a sleeping model. HAProxy sees a client hang up meanwhile only in TCP mode,
# and only if it has taken the whole body.
listen waiting
  mode tcp
  no option http-no-delay
  bind unix@{WAITING_SOCKET}
  timeout client 1h
  tcp-request inspect-delay 1h
  tcp-request content lua.await_model
  tcp-request content reject unless {{ var(txn.waited) -m bool }}
  server main unix@{RETURN_SOCKET}
"""
