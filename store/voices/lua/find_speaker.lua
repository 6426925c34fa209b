-- Finds a model's speaker cache entry for a voice, or else takes or renews the lease to extract it.
-- KEYS:
--   lease  the lease to extract
-- ARGV:
--   name           the voice's name, as _voices.lua describes it
--   upload_id      the id of the voice's generation
--   model          the model
--   token          the caller's token
--   lease_seconds  how long the lease lasts
--   damaged_url    the file of an entry to drop as damaged, or ''
-- Returns the entry as JSON, 'yours' or 'taken' for the lease, or 'gone' if the voice was replaced or removed.
-- Uses: _clock, _voices

local lease = KEYS[1]
local name, upload_id, model, token, lease_seconds, damaged_url = unpack(ARGV)
local entries = K.speakers .. upload_id
if not is_current_voice(name, upload_id) then return 'gone' end
local entry = redis.call('HGET', entries, model)
if entry and cjson.decode(entry).url ~= damaged_url then return entry end
if entry then
  redis.call('HDEL', entries, model)
  redis.call('ZADD', K.uploads, now(), damaged_url)
end
if (redis.call('GET', lease) or token) ~= token then return 'taken' end
redis.call('SET', lease, token, 'EX', lease_seconds)
return 'yours'
