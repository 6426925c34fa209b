-- KEYS: a sorted set by time
-- ARGV: member, seconds from now
redis.call('ZADD', KEYS[1], now() + ARGV[2], ARGV[1])
