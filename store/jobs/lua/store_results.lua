-- Stores and announces many Celery results at once, as Celery's Redis backend does for one.
-- ARGV:
--   keep_seconds  how long to keep them, or 0 for ever
--   ...           for each job: its id, its attempt, 1 if that attempt is a retry, and its result or ''
-- Returns for each result 1 if it is stored, or 0 if its job has been retried since.
-- Uses: _results

local keep_seconds = ARGV[1]
local function store(key, value)
  if keep_seconds == '0' then redis.call('SET', key, value) else redis.call('SETEX', key, keep_seconds, value) end
end

local accepted = {}
for index = 2, #ARGV, 4 do
  local id, attempt, is_retry, result = unpack(ARGV, index, index + 3)
  local is_current = tonumber(attempt) >= newest_attempt(id)
  accepted[#accepted + 1] = is_current and 1 or 0
  if is_current then
    if is_retry == '1' then store(K.attempt .. id, attempt) end
    if result ~= '' then
      store(K.result .. id, result)
      redis.call('PUBLISH', K.result .. id, result)
    end
  end
end
return accepted
