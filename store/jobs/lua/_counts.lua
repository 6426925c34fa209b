-- The job counts that admission limits, and the upkeep of its queue of waiting producers.
-- Uses: _admission, _clock

-- Returns the counts that admission limits, each named as its setting is without `max_`. The counts by stage are 0
-- unless `with_stages` is set, since they cost one read for each worker.
local function count_jobs(with_stages)
  local active = redis.call('ZCARD', K.index .. 'open')
  local counts = {active = active, backlog = active - redis.call('SCARD', K.finishing)}
  local stages = {'preparing', 'ready', 'decoding', 'finalizing'}
  for _, stage in ipairs(stages) do counts[stage] = 0 end
  if not with_stages then return counts end
  for _, worker_id in ipairs(redis.call('ZRANGEBYSCORE', K.workers, now(), '+inf')) do
    local on_worker = cjson.decode(redis.call('HGET', K.presence .. worker_id, 'stages') or '{}')
    for _, stage in ipairs(stages) do counts[stage] = counts[stage] + (on_worker[stage] or 0) end
  end
  return counts
end

local function leave_admission(id)
  redis.call('ZREM', K.admission_deadlines, id)
  if redis.call('ZREM', K.admission_queue, id) == 1 then wake_first_producer() end
end

-- Removes the producers that have stopped polling from the admission queue.
local function drop_dead_producers()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', K.admission_deadlines, '-inf', now())) do
    redis.call('ZREM', K.admission_queue, id)
    redis.call('ZREM', K.admission_deadlines, id)
  end
end
