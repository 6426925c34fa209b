-- Fencing Celery's results, on the Redis that holds them. An attempt is identified by the time at which its job was
-- accepted or retried, and only the newest attempt may store a result.

local function newest_attempt(id)
  return tonumber(redis.call('GET', K.attempt .. id) or 0)
end

-- Deletes any earlier attempt's result, and fences those attempts out. Returns whether there was a result.
local function forget_earlier_result(id, attempt)
  if tonumber(attempt) <= newest_attempt(id) then return false end
  redis.call('SET', K.attempt .. id, attempt, 'EX', K.stale_seconds)
  return redis.call('DEL', K.result .. id) == 1
end

-- Replaces a result that is still there, and keeps its expiry. The edit's time fences out all that is older.
local function replace_result(id, edited, result)
  if tonumber(edited) < newest_attempt(id) then return end
  if redis.call('SET', K.result .. id, result, 'XX', 'KEEPTTL') then
    redis.call('SET', K.attempt .. id, edited, 'EX', K.stale_seconds)
  end
end
