-- Cancels up to 200 open jobs, the oldest first.
-- Uses: _groups, _record, _messages, _cancel
-- ARGV: a folded unit or '' for all, the time of the newest job to cancel, the error as JSON
-- Returns how many it cancelled.
local count = 0
for _, unit in ipairs(ARGV[1] == '' and groups_in(K.index .. 'open') or {ARGV[1]}) do
  for _, entry in ipairs(oldest_of(K.index .. 'open', unit, 200 - count)) do
    local created, id = string.match(entry, '^%S+ (%S+) (.*)$')
    if tonumber(created) > tonumber(ARGV[2]) then break end
    if cancel_job(id, ARGV[3]) then count = count + 1 else redis.call('ZREM', K.index .. 'open', entry) end
  end
end
return count
