-- Reads jobs' outcomes in order, until the reply is large enough.
-- ARGV:
--   max_bytes  the reply's size after which to stop
--   ...        job ids
-- Returns a JSON list with [task, state, result, error] for each job that was read, or null where there is no such
-- job.

local max_bytes = ARGV[1]
local outcomes = {}
local left = tonumber(max_bytes)
for index = 2, #ARGV do
  local task, state, result, failure = unpack(redis.call(
    'HMGET', K.record .. ARGV[index], 'task', 'state', 'result', 'error'))
  local outcome = state
    and '[' .. cjson.encode(task) .. ',"' .. state .. '",' .. (result or 'null') .. ',' .. (failure or 'null') .. ']'
    or 'null'
  outcomes[index - 1] = outcome
  left = left - #outcome
  if left <= 0 then break end
end
return '[' .. table.concat(outcomes, ',') .. ']'
