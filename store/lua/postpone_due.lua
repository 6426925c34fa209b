-- Postpones a member's due time, unless it has been taken or removed.
-- KEYS: a sorted set by time
-- ARGV: member, seconds from now
if tonumber(redis.call('ZSCORE', KEYS[1], ARGV[1]) or -1) > 0 then redis.call('ZADD', KEYS[1], now() + ARGV[2], ARGV[1]) end
