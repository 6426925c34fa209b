-- Reads jobs' records without their results, which may be large.
-- ARGV:
--   ...  job ids
-- Returns each record as a JSON object, which is empty if there is no such job.

local records = {}
for index, id in ipairs(ARGV) do
  local fields = {}
  for _, name in ipairs(redis.call('HKEYS', K.record .. id)) do
    if name ~= 'result' then fields[name] = redis.call('HGET', K.record .. id, name) end
  end
  records[index] = cjson.encode(fields)
end
return records
