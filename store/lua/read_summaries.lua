-- Records without their results, which may be large.
-- ARGV: job ids
local records = {}
for index, id in ipairs(ARGV) do
  local fields = {}
  for _, name in ipairs(redis.call('HKEYS', K.record .. id)) do
    if name ~= 'result' then fields[name] = redis.call('HGET', K.record .. id, name) end
  end
  records[index] = cjson.encode(fields)
end
return records
