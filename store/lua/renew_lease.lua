-- KEYS: record, leases, held
-- ARGV: lease name, part, token, seconds; 0 seconds gives the lease up, for recovery to find
local seconds = tonumber(ARGV[4])
local held = holds(KEYS[1], ARGV[2], ARGV[3])
if held then redis.call('ZADD', KEYS[2], 'XX', now() + seconds, ARGV[1]) end
if held and seconds > 0 then
  redis.call('EXPIRE', KEYS[3], 86400)
  return 1
end
if held then redis.call('HDEL', KEYS[1], 'part:' .. ARGV[2] .. ':token') end
redis.call('HDEL', KEYS[3], ARGV[3])
return 0
