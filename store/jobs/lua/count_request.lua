-- Rate-limits a key over a sliding minute: counts one request, unless the key is at its limit.
-- KEYS:
--   requests  the key's recent requests, by time
-- ARGV:
--   max_requests  the limit
--   token         identifies this request, so that it is counted once
-- Returns the seconds until the key may make another request, or nothing if this one was counted.
-- Uses: _clock

local requests = KEYS[1]
local max_requests, token = ARGV[1], ARGV[2]
redis.call('ZREMRANGEBYSCORE', requests, '-inf', now() - 60)
if redis.call('ZSCORE', requests, token) then return false end
local oldest = redis.call('ZREVRANGE', requests, max_requests - 1, max_requests - 1, 'WITHSCORES')[2]
if oldest then return tostring(oldest + 60 - now()) end
redis.call('ZADD', requests, now(), token)
redis.call('EXPIRE', requests, 60)
