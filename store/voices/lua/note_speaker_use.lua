-- Records the use of a speaker cache entry, and whether a worker has it in memory. It also drops the voice's expired
-- entries.
-- ARGV:
--   upload_id     the id of the voice's generation
--   used_model    the entry's model
--   holder        "worker id/process id"
--   is_held       1 if that process has the entry in memory
--   was_used      1 if it has just used the entry
--   keep_seconds  how long to keep an unused entry
-- Returns nothing.
-- Uses: _clock, _voices

local upload_id, used_model, holder, is_held, was_used, keep_seconds = unpack(ARGV)
local entries = K.speakers .. upload_id
local listed = redis.call('HGETALL', entries)
for index = 1, #listed, 2 do
  local model = listed[index]
  local entry = cjson.decode(listed[index + 1])
  if model == used_model then entry.holders[holder] = is_held == '1' or nil end
  if now() > entry.last_used + keep_seconds then
    redis.call('HDEL', entries, model)
  elseif model == used_model and was_used == '1' then
    note_speaker_use(upload_id, model, entry, keep_seconds)
  elseif model == used_model then
    redis.call('HSET', entries, model, cjson.encode(entry))
  end
end
