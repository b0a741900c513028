-- Reads the token counts in an answer as it passes, for the log. It knows the `usage` of OpenAI's
-- APIs and of Anthropic's, whole or streamed.
--
-- A stream has no usage unless its request asks. So this adds a last member that does, which the
-- engine reads in place of the client's own, and takes the extra figures out of the answer.
-- One filter does both, as each filter slows every request.

local ASK = ',"stream_options":{"include_usage":true,"continuous_usage_stats":true}'
local REACH = 1024 -- longer than any `usage`, and than the event that has nothing else
local USAGE = '"usage": ?(%b{})' -- inside a string, these quotes would be escaped
local RUNNING_USAGE = ", ?" .. USAGE
local NO_CHOICES = '"choices": ?%[%]'
local LAST_EVENT = "data: {[^\n]-" .. NO_CHOICES .. "[^\n]-" .. USAGE .. "[^\n]*\n\n"

local Usage = { id = "usage", flags = filter.FLT_CFG_FL_HTX }
Usage.__index = Usage

function Usage:new()
  return setmetatable({ recent = "", totals = {}, finished = {} }, Usage)
end

function Usage:http_headers(txn, message)
  if not message:is_resp() then
    self.insert_at = txn:get_var("txn.insert_at")
    if not self.insert_at then return end
    local length = txn.f:req_hdr_val("content-length")
    if length then message:set_header("content-length", tostring(length + #ASK)) end
  elseif txn:get_var("txn.backend") and txn.f:status() == 200 then -- the reader routes nothing
    self.unasked = not txn.f:res_hdr("content-length") and txn:get_var("txn.unasked")
  else
    return
  end
  filter.register_data_filter(self, message.channel)
end

-- Each figure is a total so far. A request with several prompts has a `last` one for each.
function Usage:note(txn, usage, last)
  local count = {}
  for name, digits in usage:gmatch('"([%a_]+)_tokens": ?(%d+)') do
    count[name] = tonumber(digits)
  end
  local from_cache = count.cache_read_input -- not part of `input_tokens`
  local found = {
    prompt = count.prompt or count.input and count.input + (from_cache or 0),
    completion = count.completion or count.output,
    cached = count.cached or from_cache,
  }
  for name, tokens in pairs(found) do
    self.totals[name] = (self.finished[name] or 0) + tokens
    if last then self.finished[name] = self.totals[name] end
  end
  local members = ""
  for name, total in pairs(self.totals) do
    members = ('%s,"%s_tokens":%d'):format(members, name, total)
  end
  txn:set_var("txn.tokens", members)
end

-- Takes out of a stream what was asked for on the gateway's behalf.
function Usage:strip(txn, events)
  local latest
  local function take(usage)
    latest = usage
    return ""
  end
  local stripped = events:gsub("[^\n]*\n*", function(event)
    local last = event:find("[]", 1, true) and event:find(NO_CHOICES) and event:match(LAST_EVENT)
    if not last then return (event:gsub(RUNNING_USAGE, take)) end
    latest = nil
    self:note(txn, last, true)
    return self.unasked == "all" and "" or event
  end)
  if latest then self:note(txn, latest) end
  return stripped
end

function Usage:http_payload(txn, message)
  if not message:is_resp() then -- the whole body is in the buffer, since it has just been read
    assert(message:insert(ASK, self.insert_at) == #ASK)
    filter.unregister_data_filter(self, message.channel)
    return
  end
  local data = message:body()
  if not data then return end
  if not self.unasked then
    data = self.recent .. data
    for usage in data:gmatch(USAGE) do self:note(txn, usage) end
    self.recent = data:sub(-REACH)
    return
  end
  -- The end of an unfinished event stays in the buffer, and comes again with the rest of it.
  local ready = message:eom() and #data or math.max(data:match("^.*\n\n()") or 1, #data - REACH) - 1
  local stripped = self:strip(txn, data:sub(1, ready))
  if #stripped < ready then message:set(stripped .. data:sub(ready + 1)) end
  if ready < #data then return #stripped end
end

core.register_filter("usage", Usage, function(class) return class end)
