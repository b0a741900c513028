-- Finds values in JSON text, and reads them as the engine's parser, Python's, does.
--
-- It builds no tree, so a long prompt costs little. It checks only as much as it needs to find its
-- way, and raises an error where it cannot: the engine refuses the rest of what is not JSON.

local json = {}

local find, byte, sub = string.find, string.byte, string.sub
local QUOTE, BACKSLASH, COMMA = byte('"\\,', 1, 3)
local DEPTH = { [byte("{")] = 1, [byte("[")] = 1, [byte("}")] = -1, [byte("]")] = -1 }
local ESCAPES = { b = "\b", f = "\f", n = "\n", r = "\r", t = "\t" }

local function after_space(text, at)
  return (assert(find(text, "[^ \t\r\n]", at)))
end

local function end_of_string(text, at)
  repeat
    at = assert(find(text, '"', at + 1, true))
    local before = at - 1
    while byte(text, before) == BACKSLASH do before = before - 1 end
  until (at - before) % 2 == 1
  return at
end

local function end_of_value(text, at)
  local opener = byte(text, at)
  if opener == QUOTE then return end_of_string(text, at) end
  if DEPTH[opener] ~= 1 then return select(2, assert(find(text, "^[%w.+-]+", at))) end
  local depth = 1
  repeat
    at = assert(find(text, '["{}%[%]]', at + 1))
    local found = byte(text, at)
    if found == QUOTE then at = end_of_string(text, at) else depth = depth + DEPTH[found] end
  until depth == 0
  return at
end

-- A value is its place in a text.
local function value_at(text, at)
  return { text = text, first = at, last = end_of_value(text, at) }
end

-- The value's JSON text. Like the other readers, it takes nil for a member that is absent.
function json.source(value)
  return value and sub(value.text, value.first, value.last)
end

function json.is(value, opener)
  return value ~= nil and byte(value.text, value.first) == byte(opener)
end

local function unescape(units)
  local text, high = {}, nil
  for digits in units:gmatch("%x%x%x%x") do
    local unit = tonumber(digits, 16)
    if high and unit >= 0xDC00 and unit < 0xE000 then
      text[#text], high = utf8.char(0x10000 + (high - 0xD800 << 10) + unit - 0xDC00), nil
    else
      text[#text + 1], high = utf8.char(unit), unit >= 0xD800 and unit < 0xDC00 and unit or nil
    end
  end
  return table.concat(text)
end

-- The text of a string, in UTF-8. Nil for any other value. It is cut well after the longest name.
function json.string(value)
  if not json.is(value, '"') then return nil end
  local source = sub(value.text, value.first + 1, math.min(value.last - 1, value.first + 4096))
  local parts, at = {}, 1
  for escape in source:gmatch("()\\.") do
    if escape >= at then
      parts[#parts + 1], at = sub(source, at, escape - 1), escape
      while find(source, "^\\u%x%x%x%x", at) do at = at + 6 end
      if at > escape then
        parts[#parts + 1] = unescape(sub(source, escape, at - 1))
      else
        local letter = sub(source, at + 1, at + 1)
        parts[#parts + 1], at = ESCAPES[letter] or letter, at + 2
      end
    end
  end
  return table.concat(parts) .. sub(source, at)
end

-- The members of the object that starts at `at`, by name, and the place of its closing brace. Of
-- two members with one name, the last counts.
local function object_at(text, at)
  local members = {}
  at = after_space(text, select(2, assert(find(text, "^{", at))) + 1)
  while byte(text, at) == QUOTE do
    local name = value_at(text, at)
    local _, colon = assert(find(text, "^[ \t\r\n]*:", name.last + 1))
    local value = value_at(text, after_space(text, colon + 1))
    members[json.string(name) or ""] = value
    at = after_space(text, value.last + 1)
    if byte(text, at) == COMMA then at = after_space(text, at + 1) end
  end
  return members, (assert(find(text, "^}", at)))
end

-- As `members`, for a whole document, which may start with a byte order mark.
function json.document(text)
  return object_at(text, after_space(text, sub(text, 1, 3) == "\u{FEFF}" and 4 or 1))
end

function json.members(value)
  return json.is(value, "{") and object_at(value.text, value.first) or {}
end

-- An iterator over an array's elements.
function json.elements(value)
  local at = json.is(value, "[") and after_space(value.text, value.first + 1)
  return function()
    if not at or at >= value.last then return nil end
    local element = value_at(value.text, at)
    at = after_space(value.text, element.last + 1)
    if at < value.last then at = after_space(value.text, at + 1) end
    return element
  end
end

return json
