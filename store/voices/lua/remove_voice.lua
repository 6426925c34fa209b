-- Removes a voice, and schedules the deletion of its files.
-- KEYS:
--   last_generation  where to remember its generation
-- ARGV:
--   name              the voice's name, as _voices.lua describes it
--   remember_seconds  how long to remember its generation
-- Returns the URLs of its files.
-- Uses: _voices

local last_generation = KEYS[1]
local name, remember_seconds = ARGV[1], ARGV[2]
local voice = read_voice(name)
if not voice then return {} end
redis.call('HDEL', voice_location(name))
redis.call('SET', last_generation, voice.generation, 'EX', remember_seconds)
return discard_generation(voice)
