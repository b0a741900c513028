-- Holds a request until the gateway knows which replicas are up, or until a sleeping one is.

local json = require("json")

-- The wall clock. HAProxy's own differs between the two processes.
local function now(txn)
  return txn.f:date(0, "ms") / 1000
end

-- A star marks a check in progress, whose result may not have been acted on yet.
local function is_unchecked(server)
  local status = server:get_stats().check_status
  return status == "INI" or status:sub(1, 1) == "*"
end

-- A new process takes every replica to be up until it has checked it once.
core.register_action("await_checks", { "http-req" }, function(txn)
  local deadline = now(txn) + 5
  for _, server in pairs(core.backends.health.servers) do
    while is_unchecked(server) and now(txn) < deadline do core.msleep(2) end
  end
  txn:set_var("proc.checked", true)
end)

local function exchange(socket, question)
  local other = core.tcp()
  other:settimeout(5)
  local answer = other:connect("unix@" .. socket) and other:send(question) and other:receive("*l")
  other:close()
  return answer or ""
end

-- The health unit decides what to load, and how long a request may wait. `ticket` says which
-- request asks, and the answer has the members of a JSON object, or none.
local function ask_unit(txn, ticket)
  local id, since, model = ticket:match("^%S+ (%S+) (%S+) (.*)")
  local question = '{"model": "%s", "request": "%s", "waited": %.3f}\n'
  local answer = exchange("health.sock", question:format(model, id, now(txn) - since))
  local is_json, members = pcall(json.document, answer)
  return is_json and members or {}
end

-- In the main process. It leaves the unit's answer in variables, as JSON text.
core.register_action("ask_for_model", { "http-req" }, function(txn)
  local ticket = txn.sf:req_fhdr("x-gateway-waiting")
  if ticket == "" then
    local model = txn.sc:json(txn:get_var("txn.model"), "utf8s")
    ticket = ("%s %s %.3f %s"):format(txn:get_var("txn.backend"), txn.sf:uuid(), now(txn), model)
    txn.http:req_set_header("x-gateway-waiting", ticket)
  end
  local answer = ask_unit(txn, ticket)
  for _, name in ipairs({ "wait", "code", "message", "retry_after" }) do
    local value = json.source(answer[name])
    if value and value ~= "null" then txn:set_var("txn.unit_" .. name, value) end
  end
end)

-- In the reader process. The unit knows that the client is still there because it is asked again
-- and again. When the wait is over, for better or worse, the request goes back to be routed.
core.register_action("await_model", { "tcp-req" }, function(txn)
  local offset, ticket = 0, nil
  while not ticket do
    local line = txn.req:line(offset)
    offset, ticket = offset + #line, line:match("^x%-gateway%-waiting: (.*)\r\n")
  end
  local is_awake = ("GET /%s HTTP/1.0\r\n\r\n"):format(ticket:match("%S+"))
  repeat
    core.msleep(250)
    if not txn.req:may_recv() then return end -- the client has hung up
  until exchange("awake.sock", is_awake):find(" 204 ") or not ask_unit(txn, ticket).wait
  txn:set_var("txn.waited", true)
end)
