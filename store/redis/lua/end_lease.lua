-- Deletes a lease that is a single Redis key, if it still holds the caller's token.
-- KEYS:
--   lease  the lease
-- ARGV:
--   token  the holder's token
-- Returns 1 if the lease was deleted, or 0.

local lease = KEYS[1]
local token = ARGV[1]
if redis.call('GET', lease) == token then return redis.call('DEL', lease) end
return 0
