-- Put before every script. A script may be sent twice when its reply is lost, so each is safe to repeat.

local function now()
  local time = redis.call('TIME')
  return time[1] + time[2] / 1e6
end

local function has_ended(record)
  local state = redis.call('HGET', record, 'state')
  return state ~= 'queued' and state ~= 'running'
end

local function holds(record, part, token)
  return redis.call('HGET', record, 'part:' .. part .. ':token') == token
end

-- The one place where a job gets its outcome. `field` is 'result' or 'error'.
local function end_job(record, log, state, field, outcome)
  if has_ended(record) then return false end
  redis.call('HSET', record, 'state', state, field, outcome, 'ended', now())
  redis.call('HDEL', record, 'activity', 'activity_progress')
  if state == 'succeeded' then redis.call('HSET', record, 'progress', 1) end
  redis.call('XADD', log, '*', 'ended', state)
  return true
end

-- Notes that the outcome is published, and starts the job's retention.
local function retire(record, log, leases, uploads, lease, keep_seconds, upload)
  redis.call('HSET', record, 'published', 1)
  redis.call('ZREM', leases, lease)
  if tonumber(keep_seconds) > 0 then
    redis.call('EXPIRE', record, keep_seconds)
    redis.call('EXPIRE', log, keep_seconds)
    if upload ~= '' then redis.call('ZADD', uploads, now() + keep_seconds, upload) end
  end
end
