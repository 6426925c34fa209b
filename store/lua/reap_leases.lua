-- Sends again each part whose lease ran out. It stays claimable, and is sent again later in case its message is lost.
-- Uses: _wake
-- ARGV: seconds until then
-- A score below zero is such a lease: minus the time at which to send it again.
local time = now()
local lapsed = redis.call('ZRANGEBYSCORE', K.leases, -time, time, 'LIMIT', 0, 100)
for index = #lapsed, 1, -1 do
  local id, part = string.match(lapsed[index], '^(.*)/(%d+)$')
  local state = redis.call('HGET', K.record .. id, 'state')
  if state then
    redis.call('ZADD', K.leases, -(time + ARGV[1]), lapsed[index])
    -- A job that was handed back keeps its priority. One that was cut off has waited long enough.
    wake(id, part, 'first', state ~= 'queued' and 'high' or nil)
  else
    redis.call('ZREM', K.leases, lapsed[index])
  end
end
return #lapsed
