-- Counts one of a key's requests, unless it has made its most within the last minute.
-- KEYS: the key's requests, by time
-- ARGV: the most, a token for this request
-- Returns the seconds until it may make another, or nothing if this one is counted.
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now() - 60)
if redis.call('ZSCORE', KEYS[1], ARGV[2]) then return false end
local oldest = redis.call('ZREVRANGE', KEYS[1], ARGV[1] - 1, ARGV[1] - 1, 'WITHSCORES')[2]
if oldest then return tostring(oldest + 60 - now()) end
redis.call('ZADD', KEYS[1], now(), ARGV[2])
redis.call('EXPIRE', KEYS[1], 60)
