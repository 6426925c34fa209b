-- Publishing an ended job's outcome to Celery, and what follows it.
-- Uses: _clock, _leases

-- Only one part of an ended job publishes the outcome: the first that asks.
local function may_publish(id, part)
  redis.call('HSETNX', K.record .. id, 'publisher', part)
  return tonumber(redis.call('HGET', K.record .. id, 'publisher')) == part
end

-- Marks the outcome as published, and schedules the deletion of the job's keys and files. `retention.seconds` is how
-- long to keep them, or 0 for ever. `retention.results` says which Redis has Celery's result.
local function start_retention(lease, retention, upload)
  redis.call('HSET', K.record .. lease.job_id, 'published', retention.results)
  drop_lease(lease)
  local outputs, state, task, speaks = unpack(redis.call(
    'HMGET', K.record .. lease.job_id, 'outputs', 'state', 'task', 'speaks'))
  speaks = speaks or task == 'speechfleet.speak'
  if outputs and state == 'succeeded' then
    -- A job that made audio keeps its file and loses any sentences. Any other job's folder holds only reference
    -- recordings, and is deleted whole.
    redis.call('ZADD', K.uploads, now(), outputs .. (speaks and 'sentences/' or ''))
    outputs = speaks and outputs
  end
  if upload ~= '' and state == 'succeeded' then redis.call('ZADD', K.uploads, now(), upload) end
  if retention.seconds > 0 then
    if outputs then redis.call('ZADD', K.uploads, now() + retention.seconds, outputs) end
    for _, prefix in ipairs({K.record, K.log, K.parts}) do
      redis.call('EXPIRE', prefix .. lease.job_id, retention.seconds)
    end
    -- A failed or cancelled job keeps its input, so that it can be retried.
    if upload ~= '' and state ~= 'succeeded' then redis.call('ZADD', K.uploads, now() + retention.seconds, upload) end
  end
end
