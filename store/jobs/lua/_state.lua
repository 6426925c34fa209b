-- A job is open while it is queued or running. Every other state is an outcome.

local function is_open(state)
  return state == 'queued' or state == 'running'
end

-- A job with no record also counts as ended.
local function has_ended(id)
  return not is_open(redis.call('HGET', K.record .. id, 'state'))
end
