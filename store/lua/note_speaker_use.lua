-- Notes an entry's use, and whether the worker now has it in memory. It also drops the entries whose time is up.
-- Uses: _presence, _voices
-- ARGV: the upload's id, the model, the holder, 1 if it holds the entry, 1 if it has just used it, seconds to keep it
local entries = K.speakers .. ARGV[1]
local listed = redis.call('HGETALL', entries)
for index = 1, #listed, 2 do
  local model, entry = listed[index], cjson.decode(listed[index + 1])
  if model == ARGV[2] then entry.holders[ARGV[3]] = ARGV[4] == '1' or nil end
  if now() > entry.last_used + ARGV[6] then
    redis.call('HDEL', entries, model)
  elseif model == ARGV[2] and ARGV[5] == '1' then
    note_use(ARGV[1], model, entry, ARGV[6])
  elseif model == ARGV[2] then
    redis.call('HSET', entries, model, cjson.encode(entry))
  end
end
