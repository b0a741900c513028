-- Reads a request's body. Both processes run this, so a body is read alike whatever its size.

local json = require("json")

local OPENING_ROLES = { system = true, developer = true, user = true }
local TRUE = { ["true"] = true, ["1"] = true, t = true, y = true, yes = true, on = true }

-- The engine takes several spellings for true.
local function is_true(value)
  return TRUE[(json.string(value) or json.source(value) or ""):lower()]
end

-- Percent-encoded as by Python's `quote`, so that any name passes unchanged in a header.
local function encoded(text)
  return text and text:sub(1, 1024):gsub("[^%w_.~/-]", function(character)
    return ("%%%02X"):format(character:byte())
  end)
end

-- A conversation is known by its messages before the model's first, which every turn repeats.
-- Returns their text, and whether the model has had a turn.
local function opening_of(messages)
  local last
  local function text() return last and messages.text:sub(messages.first, last) end
  for message in json.elements(messages) do
    if not OPENING_ROLES[json.string(json.members(message).role)] then return text(), true end
    last = message.last
  end
  return text(), false
end

-- Which of a stream's usage figures the client did not ask for: "all", or the "running" ones in
-- each event. Nil if it asked for both, or if its options are such that the engine refuses them.
local function unasked_usage(options)
  if not options or json.source(options) == "null" then return "all" end
  if not json.is(options, "{") then return nil end
  local asked = json.members(options)
  for name in pairs(asked) do
    if name ~= "include_usage" and name ~= "continuous_usage_stats" then return nil end
  end
  if asked.include_usage and not is_true(asked.include_usage) then return "all" end
  return not is_true(asked.continuous_usage_stats) and "running" or nil
end

local function read(txn, body)
  local request, closing_brace = json.document(body)
  local opening, follows = opening_of(request.messages or request.input)
  local streams = txn.sf:path():find("/completions$") and is_true(request.stream)
  local unasked = streams and unasked_usage(request.stream_options)
  return {
    model = encoded(json.string(request.model)),
    previous = encoded(json.string(request.previous_response_id)),
    conversation = opening and txn.sc:xxh64(opening),
    follows = follows and "1",
    unasked = unasked,
    ["insert-at"] = unasked and tostring(closing_brace - 1),
  }
end

core.register_action("read_request", { "http-req" }, function(txn)
  local is_json, found = pcall(read, txn, txn.sf:req_body())
  for name, value in pairs(is_json and found or {}) do
    if value then txn.http:req_set_header("x-gateway-" .. name, value) end
  end
  if txn.f:req_body_len() > 1 << 20 then collectgarbage() end
end)
