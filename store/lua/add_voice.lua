-- Makes an upload a voice's newest generation.
-- Uses: _presence, _voices
-- KEYS: the name's last generation, if it was removed
-- ARGV: the folded name, the voice as JSON
-- Returns the voice as JSON and then the files of the generation before, or nothing if the upload is lost.
local voice, before = cjson.decode(ARGV[2]), read_voice(ARGV[1])
if before and before.id == voice.id then return {cjson.encode(before)} end
if tonumber(redis.call('ZSCORE', K.uploads, voice.reference) or -1) < 0 then return false end
voice.generation, voice.created = 1 + (before and before.generation or redis.call('GET', KEYS[1]) or 0), now()
local voices, field = place_of_voice(ARGV[1])
redis.call('HSET', voices, field, cjson.encode(voice))
-- From here on the voice owns the file.
redis.call('ZREM', K.uploads, voice.reference)
redis.call('DEL', KEYS[1])
return {cjson.encode(voice), unpack(before and discard(before) or {})}
