-- Makes an upload the newest generation of a voice.
-- KEYS:
--   last_generation  the generation that this name had, if it was removed
-- ARGV:
--   name        the voice's name, as _voices.lua describes it
--   voice_json  the new `Voice`
-- Returns the stored voice as JSON, followed by the files of the generation that it replaces, or nothing if the
-- upload is lost.
-- Uses: _clock, _voices

local last_generation = KEYS[1]
local name, voice_json = ARGV[1], ARGV[2]
local voice = cjson.decode(voice_json)
local previous = read_voice(name)
if previous and previous.id == voice.id then return {cjson.encode(previous)} end
if tonumber(redis.call('ZSCORE', K.uploads, voice.reference) or -1) < 0 then return false end
voice.generation = 1 + (previous and previous.generation or redis.call('GET', last_generation) or 0)
voice.created = now()
local voices, field = voice_location(name)
redis.call('HSET', voices, field, cjson.encode(voice))
-- The voice now owns the file, so it is no longer due for deletion.
redis.call('ZREM', K.uploads, voice.reference)
redis.call('DEL', last_generation)
return {cjson.encode(voice), unpack(previous and discard_generation(previous) or {})}
