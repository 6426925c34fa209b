-- Reads each unit's newest entries in an index.
-- KEYS:
--   index  the index
-- ARGV:
--   only_unit    a folded unit, or '' for all
--   max_entries  the limit for each unit
--   cursor       the "time id" that entries must be older than, or ''
-- Returns the entries.
-- Uses: _groups

local index = KEYS[1]
local only_unit, max_entries, cursor = unpack(ARGV)
local found = {}
for _, unit in ipairs(only_unit == '' and groups_in(index) or {only_unit}) do
  local from = '(' .. unit .. (cursor == '' and '!' or ' ' .. cursor)
  for _, entry in ipairs(redis.call('ZREVRANGEBYLEX', index, from, '[' .. unit .. ' ', 'LIMIT', 0, max_entries)) do
    found[#found + 1] = entry
  end
end
return found
