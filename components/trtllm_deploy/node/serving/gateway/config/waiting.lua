-- Holds a request until the gateway knows which replicas are up, or until a sleeping one is.

local json = require("json")

local ASK_MS, LOOK_MS = 250, 25

local function now()
  local time = core.now()
  return time.sec + time.usec / 1e6
end

-- A new process takes every replica to be up until it has checked it once.
core.register_action("await_checks", { "http-req" }, function(txn)
  local deadline = now() + 5
  for _, server in pairs(core.backends.health.servers) do
    while server:get_stats().check_status:find("INI") and now() < deadline do core.msleep(2) end
  end
  txn:set_var("proc.checked", true)
end)

-- The health unit's answer to one line, as the members of a JSON object. None if it gives none.
local function ask(question)
  local unit = core.tcp()
  unit:settimeout(5)
  local answer = unit:connect("unix@health.sock") and unit:send(question) and unit:receive("*l")
  unit:close()
  local is_json, members = pcall(json.document, answer or "")
  return is_json and members or {}
end

-- The unit decides what to load, and how long a request may wait. It knows that a client is still
-- there because it is asked again and again. Its refusal is left in variables, as JSON text.
core.register_action("await_model", { "http-req" }, function(txn, backend)
  local id, since = txn.sf:req_fhdr("x-gateway-waiting"):match("(%S+) (%S+)")
  id, since = id or txn.sf:uuid(), tonumber(since) or now()
  txn.http:req_set_header("x-gateway-waiting", ("%s %.3f"):format(id, since))
  local question = '{"model": "%s", "request": "%s", "waited": %.3f}\n'
  local model = txn.sc:json(txn:get_var("txn.model"), "utf8s")
  while true do
    local answer = ask(question:format(model, id, now() - since))
    if not answer.wait then
      for _, name in ipairs({ "code", "message", "retry_after" }) do
        local value = json.source(answer[name])
        if value and value ~= "null" then txn:set_var("txn.refusal_" .. name, value) end
      end
      return
    end
    for _ = 1, ASK_MS // LOOK_MS do
      if txn.f:nbsrv(backend) > 0 then return end
      -- A process that has been replaced checks no replica, so its successor has to go on waiting.
      if txn.f:stopping() == 1 then return txn:set_var("txn.next", "successor:read") end
      core.msleep(LOOK_MS)
    end
  end
end, 1)
