-- Cancels up to 200 open jobs, the oldest first.
-- Uses: _groups, _record, _messages, _cancel
-- ARGV: a folded unit or '' for all, the time of the newest job to cancel, the error as JSON, a key's name or '' for all
-- Returns how many it cancelled.
local count, open = 0, index_of('open', ARGV[4] ~= '' and ARGV[4])
for _, unit in ipairs(ARGV[1] == '' and groups_in(open) or {ARGV[1]}) do
  for _, entry in ipairs(oldest_of(open, unit, 200 - count)) do
    local created, id = string.match(entry, '^%S+ (%S+) (.*)$')
    if tonumber(created) > tonumber(ARGV[2]) then break end
    if cancel_job(id, ARGV[3]) then count = count + 1 else redis.call('ZREM', open, entry) end
  end
end
return count
