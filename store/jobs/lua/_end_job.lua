-- Ending a job. Every job gets its outcome here.
-- Uses: _admission, _clock, _counters, _indexes, _reserved, _state, _units, _usage

-- A job's total time in queues: its `queue_seconds`, plus the current wait if `queued_at` is set.
local function seconds_queued(queue_seconds, queued_at)
  return string.format('%.6f', (queue_seconds or 0) + math.max(0, now() - (tonumber(queued_at) or now())))
end

-- The results of a job's own task and of its finished steps, as one result's JSON. Nothing if the own task is unfinished.
local function finished_results(id)
  local results = {}
  for step = 0, (tonumber(redis.call('HGET', K.record .. id, 'step')) or 0) - 1 do
    local result = redis.call('HGET', K.parts .. id, 'result:' .. step)
    if not result then break end
    results[step + 1] = result
  end
  if #results < 2 then return results[1] end
  -- The JSON is joined as text, since cjson would turn empty lists into objects and round numbers.
  return string.sub(results[1], 1, -2) .. ',"then":[' .. table.concat(results, ',', 2) .. ']}'
end

-- Gives an open job its final `state`. `outcome` is the result or the error as JSON, and `used` is its usage, for
-- `count_usage`. Returns false if the job had already ended.
local function end_job(id, state, outcome, used)
  local record = K.record .. id
  local old_state, queue_seconds, queued_at, progress, unit, created, admission_seconds, webhook, owner = unpack(
    redis.call('HMGET', record,
      'state', 'queue_seconds', 'queued_at', 'progress', 'unit', 'created', 'admission_seconds', 'webhook', 'owner'))
  if not is_open(old_state) then return false end
  count_usage(id, used)
  local queued = seconds_queued(queue_seconds, queued_at)
  redis.call('HSET', record, 'state', state, state == 'succeeded' and 'result' or 'error', outcome, 'ended', now(),
    'queue_seconds', queued, 'progress', state == 'succeeded' and 1 or progress or 0,
    'activity', '', 'activity_progress', '', 'queued_at', '')
  local finished = state ~= 'succeeded' and finished_results(id)
  if finished then redis.call('HSET', record, 'result', finished) end
  redis.call('XADD', K.log .. id, '*', 'ended', state)
  local entry = index_entry(id, unit, created)
  remove_from_index('open', owner, entry)
  if owner then release_audio(owner, redis.call('HGET', record, 'reserved')) end
  add_to_index(state, owner, entry)
  if progress then
    redis.call('SREM', K.finishing, id)
    if state == 'succeeded' then redis.call('DEL', K.parts .. id) end
  end
  add_total('jobs ' .. fold_unit(unit) .. ' ' .. state, 1)
  add_total('seconds ' .. fold_unit(unit) .. ' queue', queued)
  add_total('seconds ' .. fold_unit(unit) .. ' admission', admission_seconds)
  if webhook then
    redis.call('HDEL', record, 'webhook_tries')
    redis.call('ZADD', K.webhooks, now(), id)
    redis.call('EXPIRE', K.webhooks, K.stale_seconds)
  end
  wake_first_producer()
  return true
end
