-- Finds what a model has derived from a voice, or else takes the lease to derive it.
-- Uses: _presence, _voices
-- KEYS: the lease
-- ARGV: the folded name, the upload's id, the model, a token, the lease's seconds, a file found damaged or ''
-- Returns the entry as JSON, 'yours', 'taken', or 'gone' if the voice was replaced or removed.
local entries, model, token = K.speakers .. ARGV[2], ARGV[3], ARGV[4]
if not is_current(ARGV[1], ARGV[2]) then return 'gone' end
local entry = redis.call('HGET', entries, model)
if entry and cjson.decode(entry).url ~= ARGV[6] then return entry end
if entry then
  redis.call('HDEL', entries, model)
  redis.call('ZADD', K.uploads, now(), ARGV[6])
end
if (redis.call('GET', KEYS[1]) or token) ~= token then return 'taken' end
redis.call('SET', KEYS[1], token, 'EX', ARGV[5])
return 'yours'
