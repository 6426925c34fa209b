-- Takes the leases that ran out. Each stays claimable, and is taken again later in case its message is lost.
-- KEYS: leases
-- ARGV: seconds until then
-- A score below zero is such a lease: minus the time at which to take it again.
local time = now()
local lapsed = redis.call('ZRANGEBYSCORE', KEYS[1], -time, time, 'LIMIT', 0, 100)
for _, name in ipairs(lapsed) do redis.call('ZADD', KEYS[1], -(time + ARGV[1]), name) end
return lapsed
