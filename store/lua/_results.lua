-- These run on the Redis that has Celery's results. An attempt goes by the time at which its job was accepted or
-- retried. The newest attempt is the fencing token for the job's result.
local function newest_attempt(id)
  return tonumber(redis.call('GET', K.attempt .. id) or 0)
end

-- Deletes the result of the attempts before this one, and keeps them from storing one. Returns whether there was one.
local function forget_earlier_result(id, attempt)
  if tonumber(attempt) <= newest_attempt(id) then return false end
  redis.call('SET', K.attempt .. id, attempt, 'EX', K.demand_seconds)
  return redis.call('DEL', K.result .. id) == 1
end
