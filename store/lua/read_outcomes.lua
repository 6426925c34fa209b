-- ARGV: the bytes of results after which to stop, then job ids
-- Returns JSON: for the first jobs, each one's task, state, result and error, or null if there is no such job.
local outcomes, left = {}, tonumber(ARGV[1])
for index = 2, #ARGV do
  local task, state, result, failure = unpack(redis.call('HMGET', K.record .. ARGV[index], 'task', 'state', 'result', 'error'))
  local outcome = state
    and '[' .. cjson.encode(task) .. ',"' .. state .. '",' .. (result or 'null') .. ',' .. (failure or 'null') .. ']'
    or 'null'
  outcomes[index - 1], left = outcome, left - #outcome
  if left <= 0 then break end
end
return '[' .. table.concat(outcomes, ',') .. ']'
