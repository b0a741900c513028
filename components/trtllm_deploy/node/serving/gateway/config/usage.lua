-- Reads the token counts in an answer as it passes, for the log. It knows the `usage` of OpenAI's
-- APIs and of Anthropic's, whole or streamed.

local REACH = 1024 -- longer than any `usage`, and than the event that has nothing else
local USAGE = '"usage": ?(%b{})' -- inside a string, these quotes would be escaped
local LAST_EVENT = 'data: {[^\n]-"choices": ?%[%][^\n]-' .. USAGE .. "[^\n]*\n\n"

local Usage = { id = "count tokens", flags = filter.FLT_CFG_FL_HTX }
Usage.__index = Usage

function Usage:new()
  return setmetatable({ recent = "", totals = {}, finished = {} }, Usage)
end

function Usage:http_headers(txn, message)
  if not message:is_resp() or txn.f:status() ~= 200 then return end
  self.unasked = not txn.f:res_hdr("content-length") and txn:get_var("txn.unasked")
  filter.register_data_filter(self, message.channel)
end

local function count(usage, name)
  return tonumber(usage:match('"' .. name .. '": ?(%d+)'))
end

-- Each figure is a total so far. A request with several prompts has a `last` one for each.
function Usage:note(txn, usage, last)
  local read_from_cache = count(usage, "cache_read_input_tokens") -- not part of `input_tokens`
  local input = count(usage, "input_tokens")
  local found = {
    prompt = count(usage, "prompt_tokens") or input and input + (read_from_cache or 0),
    completion = count(usage, "completion_tokens") or count(usage, "output_tokens"),
    cached = count(usage, "cached_tokens") or read_from_cache,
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

-- Takes out of a stream what request.lua asked for on the gateway's behalf.
function Usage:strip(txn, events)
  return (events:gsub("[^\n]*\n*", function(event)
    local last = event:find('"choices": ?%[%]') and event:match(LAST_EVENT)
    if last then
      self:note(txn, last, true)
      return self.unasked == "all" and "" or event
    end
    return (event:gsub(", ?" .. USAGE, function(usage)
      self:note(txn, usage)
      return ""
    end))
  end))
end

function Usage:http_payload(txn, message)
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

core.register_filter("count_tokens", Usage, function(class) return class end)
