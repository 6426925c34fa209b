-- Takes the members that are due. They become due again later, in case the taker dies.
-- KEYS: a sorted set by time
-- ARGV: seconds until then
-- A score below zero is such a member: minus the time at which to take it again.
local time = now()
local due = redis.call('ZRANGEBYSCORE', KEYS[1], -time, time, 'LIMIT', 0, 100)
for _, member in ipairs(due) do redis.call('ZADD', KEYS[1], -(time + ARGV[1]), member) end
return due
