-- Publishes the speaker cache entry that the lease's holder has extracted.
-- KEYS:
--   lease  the lease to extract
-- ARGV:
--   name          the voice's name, as _voices.lua describes it
--   upload_id     the id of the voice's generation
--   model         the model
--   token         the holder's token
--   entry_json    the entry
--   keep_seconds  how long to keep it unused
-- Returns whether the entry was accepted. If not, its file stays due for deletion.
-- Uses: _voices

local lease = KEYS[1]
local name, upload_id, model, token, entry_json, keep_seconds = unpack(ARGV)
local entry = cjson.decode(entry_json)
local existing = redis.call('HGET', K.speakers .. upload_id, model)
if existing then return cjson.decode(existing).url == entry.url end
if redis.call('GET', lease) ~= token or not is_current_voice(name, upload_id) then return false end
note_speaker_use(upload_id, model, entry, keep_seconds)
return true
