-- Publishes what the lease's holder has derived.
-- Uses: _presence, _voices
-- KEYS: the lease
-- ARGV: the folded name, the upload's id, the model, the token, the entry as JSON, seconds to keep it unused
-- Returns whether it was taken. If not, its file stays due.
local entry, before = cjson.decode(ARGV[5]), redis.call('HGET', K.speakers .. ARGV[2], ARGV[3])
if before then return cjson.decode(before).url == entry.url end
if redis.call('GET', KEYS[1]) ~= ARGV[4] or not is_current(ARGV[1], ARGV[2]) then return false end
note_use(ARGV[2], ARGV[3], entry, ARGV[6])
return true
