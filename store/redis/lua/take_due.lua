-- Takes up to 100 due members of a schedule. A taken member comes due again in case its taker dies. Its score is then
-- negative: minus the time at which to take it again.
-- KEYS:
--   schedule  a sorted set whose scores are due times
-- ARGV:
--   retry_seconds  the time until a taken member is due again
-- Returns the members.
-- Uses: _clock

local schedule = KEYS[1]
local retry_seconds = ARGV[1]
local time = now()
local due = redis.call('ZRANGEBYSCORE', schedule, -time, time, 'LIMIT', 0, 100)
for _, member in ipairs(due) do redis.call('ZADD', schedule, -(time + retry_seconds), member) end
return due
