-- Stores and announces many results at once, as Celery's Redis backend does for one.
-- Uses: _results
-- ARGV: seconds to keep or 0, then for each job its id, its attempt, 1 if that is a retry, and its result or ''
-- Returns the jobs that have been retried since, whose results are refused.
local function keep(key, value)
  if ARGV[1] == '0' then redis.call('SET', key, value) else redis.call('SETEX', key, ARGV[1], value) end
end

local stale = {}
for index = 2, #ARGV, 4 do
  local id, attempt, is_retry, result = unpack(ARGV, index, index + 3)
  if tonumber(attempt) < newest_attempt(id) then
    stale[#stale + 1] = id
  else
    if is_retry == '1' then keep(K.attempt .. id, attempt) end
    if result ~= '' then
      keep(K.result .. id, result)
      redis.call('PUBLISH', K.result .. id, result)
    end
  end
end
return stale
