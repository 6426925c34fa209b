-- Stores and announces many Celery results at once, as Celery's Redis backend does for one.
-- ARGV:
--   keep_seconds  how long to keep them, or 0 for ever
--   ...           for each job: its id, its attempt, 1 if that attempt is a retry, and its result or ''
-- Returns the ids of the jobs that have been retried since, whose results are refused.
-- Uses: _results

local keep_seconds = ARGV[1]
local function store(key, value)
  if keep_seconds == '0' then redis.call('SET', key, value) else redis.call('SETEX', key, keep_seconds, value) end
end

local stale = {}
for index = 2, #ARGV, 4 do
  local id, attempt, is_retry, result = unpack(ARGV, index, index + 3)
  if tonumber(attempt) < newest_attempt(id) then
    stale[#stale + 1] = id
  else
    if is_retry == '1' then store(K.attempt .. id, attempt) end
    if result ~= '' then
      store(K.result .. id, result)
      redis.call('PUBLISH', K.result .. id, result)
    end
  end
end
return stale
