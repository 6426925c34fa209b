-- Publishes the report of a worker's child in the worker's presence.
-- KEYS:
--   presence  the worker's presence
-- ARGV:
--   presence_seconds  how long the presence lasts, if this call creates it
--   report_json       the report
--   pid               the child's process id
--   warm              its loaded units, as ",one,two,"
--   loading           the unit that it is loading, or ''
-- Returns the number of workers.
-- Uses: _clock

local presence = KEYS[1]
local presence_seconds, report_json, pid, warm, loading = unpack(ARGV)
redis.call('HSET', presence, 'child', report_json, 'pid', pid, 'warm', warm, 'loading', loading, 'at', now())
-- An existing expiry is never extended here, because only the parent may keep a presence alive.
if redis.call('TTL', presence) < 0 then redis.call('EXPIRE', presence, presence_seconds) end
return redis.call('ZCARD', K.workers)
