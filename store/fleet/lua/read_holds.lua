-- Drops expired holds, and lists the rest.
-- KEYS:
--   holds  the set of holds
-- Returns each hold as "unit/token".
-- Uses: _clock

local holds = KEYS[1]
redis.call('ZREMRANGEBYSCORE', holds, '-inf', now())
return redis.call('ZRANGE', holds, 0, -1)
