-- Cancels up to 200 open jobs, the oldest first.
-- ARGV:
--   only_unit    a folded unit, or '' for all
--   max_created  the time after which jobs are spared
--   error_json   each job's error
--   owner        a key's name, or '' for all
-- Returns how many jobs it cancelled.
-- Uses: _cancel, _groups, _indexes

local only_unit, max_created, error_json, owner = unpack(ARGV)
local count = 0
local open = index_key('open', owner ~= '' and owner)
for _, unit in ipairs(only_unit == '' and groups_in(open) or {only_unit}) do
  for _, entry in ipairs(first_in_group(open, unit, 200 - count)) do
    local created, id = string.match(entry, '^%S+ (%S+) (.*)$')
    if tonumber(created) > tonumber(max_created) then break end
    if cancel_job(id, error_json) then count = count + 1 else redis.call('ZREM', open, entry) end
  end
end
return count
