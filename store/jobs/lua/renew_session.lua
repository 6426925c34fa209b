-- Opens or renews a key's live session. A session is opened only if the key has fewer than its limit.
-- KEYS:
--   sessions  the key's sessions, by when each expires
-- ARGV:
--   token         identifies the session
--   seconds       how long it lasts without another call
--   max_sessions  the limit, or '' to renew a session that is open already
-- Returns 1, or nothing if the key is at its limit.
-- Uses: _clock

local sessions = KEYS[1]
local token, seconds, max_sessions = unpack(ARGV)
redis.call('ZREMRANGEBYSCORE', sessions, '-inf', now())
local is_full = max_sessions ~= '' and redis.call('ZCARD', sessions) >= tonumber(max_sessions)
if is_full and not redis.call('ZSCORE', sessions, token) then return false end
redis.call('ZADD', sessions, now() + seconds, token)
redis.call('EXPIRE', sessions, seconds)
return 1
