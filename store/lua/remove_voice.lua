-- Uses: _presence, _voices
-- KEYS: the name's last generation
-- ARGV: the folded name, seconds to remember its generation
-- Returns its files.
local voice = read_voice(ARGV[1])
if not voice then return {} end
redis.call('HDEL', place_of_voice(ARGV[1]))
redis.call('SET', KEYS[1], voice.generation, 'EX', ARGV[2])
return discard(voice)
