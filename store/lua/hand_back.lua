-- Puts a job back unfinished. Its lease runs on with no holder, and recovery sends it again when that ends.
-- KEYS: record, leases, held
-- ARGV: lease name, part, token, seconds, the reason, 1 to take back its try, 1 to count a strike
local record, part = KEYS[1], 'part:' .. ARGV[2]
redis.call('HDEL', KEYS[3], ARGV[3])
if not holds(record, ARGV[2], ARGV[3]) then return end
redis.call('HDEL', record, part .. ':token')
redis.call('ZADD', KEYS[2], now() + ARGV[4], ARGV[1])
if has_ended(record) then return end
redis.call('HSET', record, 'state', 'queued', 'activity', ARGV[5], 'activity_progress', '')
redis.call('HINCRBY', record, part .. ':tries', 0 - ARGV[6])
redis.call('HINCRBY', record, 'strikes', ARGV[7])
