-- Put before every script, after `K`, the names from keys.py. A script may be sent twice when its reply is lost,
-- so each is safe to repeat.

local clock
local function now()
  if not clock then
    local time = redis.call('TIME')
    clock = time[1] + time[2] / 1e6
  end
  return clock
end

local function fold(unit)
  return (string.gsub(string.lower(unit), '_', '-'))
end

local function is_open(state)
  return state == 'queued' or state == 'running'
end

local function has_ended(id)
  return not is_open(redis.call('HGET', K.record .. id, 'state'))
end

local function name_of(lease)
  return lease.job_id .. '/' .. lease.part
end

local function field_of(lease, field)
  return 'part:' .. lease.part .. ':' .. field
end

local function holds(lease)
  return redis.call('HGET', K.record .. lease.job_id, field_of(lease, 'token')) == lease.token
end

-- Wakes the producer that has waited longest for admission.
local function ring()
  local first = redis.call('ZRANGE', K.line, 0, 0)[1]
  if first then
    redis.call('LPUSH', K.bell .. first, 1)
    redis.call('LTRIM', K.bell .. first, 0, 0)
    redis.call('EXPIRE', K.bell .. first, 10)
  end
end

-- The one place where a job is accepted. What follows `priority` is more fields and values, in turn.
local function begin_job(id, format, task, unit, priority, ...)
  local time = now()
  redis.call('HSET', K.record .. id, 'format', format, 'parts', 1, 'state', 'queued', 'created', time,
    'queued_at', time, 'task', task, 'unit', unit, 'priority', priority, ...)
  redis.call('SADD', K.active, id)
end

-- A record's `queue_seconds`, with the wait that began at its `queued_at` if that is still going on.
local function seconds_queued(so_far, since)
  return string.format('%.6f', (so_far or 0) + math.max(0, now() - (tonumber(since) or now())))
end

-- The one place where a job gets its outcome.
local function end_job(id, state, outcome)
  local record = K.record .. id
  local was, so_far, since, progress = unpack(redis.call(
    'HMGET', record, 'state', 'queue_seconds', 'queued_at', 'progress'))
  if not is_open(was) then return false end
  redis.call('HSET', record, 'state', state, state == 'succeeded' and 'result' or 'error', outcome, 'ended', now(),
    'queue_seconds', seconds_queued(so_far, since), 'progress', state == 'succeeded' and 1 or progress or 0)
  redis.call('HDEL', record, 'activity', 'activity_progress', 'queued_at', 'saved')
  redis.call('XADD', K.log .. id, '*', 'ended', state)
  redis.call('SREM', K.active, id)
  if progress then redis.call('SREM', K.finishing, id) end
  ring()
  return true
end

-- Notes that the outcome is published, and starts the job's retention.
local function retire(lease, keep_seconds, upload)
  redis.call('HSET', K.record .. lease.job_id, 'published', 1)
  redis.call('ZREM', K.leases, name_of(lease))
  if tonumber(keep_seconds) > 0 then
    redis.call('EXPIRE', K.record .. lease.job_id, keep_seconds)
    redis.call('EXPIRE', K.log .. lease.job_id, keep_seconds)
    if upload ~= '' then redis.call('ZADD', K.uploads, now() + keep_seconds, upload) end
  end
end
