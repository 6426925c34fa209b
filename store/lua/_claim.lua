-- Takes a lease. `terms` has the lease's seconds, the worker's name, the most tries, and the error after those.
-- Returns the lease and the record, whose job may have ended and need only publishing. Returns false if the job is
-- gone, is published, or is another's.
local function claim(lease, terms)
  local id, time, name = lease.job_id, now(), name_of(lease)
  local record, presence, held = K.record .. id, K.presence .. lease.worker_id, K.held .. lease.worker_id
  local fields, listed = {}, redis.call('HGETALL', record)
  for index = 1, #listed, 2 do fields[listed[index]] = listed[index + 1] end
  if not fields.state then return false end
  if fields[field_of(lease, 'token')] ~= lease.token then
    if fields.published or tonumber(redis.call('ZSCORE', K.leases, name) or 0) > time then return false end
    -- Tries are counted at the start, because a job that kills its worker reports nothing.
    local tries = tonumber(fields[field_of(lease, 'tries')] or 0)
    if tries >= terms.tries and end_job(id, 'failed', terms.crashed) then fields.state = 'failed' end
    if is_open(fields.state) then
      fields.state, fields[field_of(lease, 'tries')] = 'running', tostring(tries + 1)
      fields.queue_seconds = seconds_queued(fields.queue_seconds, fields.queued_at)
      redis.call('HSET', record, 'state', 'running', 'started', fields.started or time, 'queued_at', '',
        'queue_seconds', fields.queue_seconds, field_of(lease, 'worker'), terms.worker,
        field_of(lease, 'tries'), tries + 1, 'activity', '', 'activity_progress', '')
      if fields.progress then redis.call('SREM', K.finishing, id) end
    end
    redis.call('HSET', record, field_of(lease, 'token'), lease.token)
  end
  redis.call('ZADD', K.leases, time + terms.seconds, name)
  local text = cjson.encode(lease)
  redis.call('HSET', held, lease.token, text)
  redis.call('EXPIRE', held, 86400)
  local warm, idle_until = unpack(redis.call('HMGET', presence, 'warm', 'idle_until'))
  if idle_until then redis.call('HDEL', presence, 'idle_until') end
  local unit = fold(fields.unit)
  if string.find(warm or '', ',' .. unit .. ',', 1, true) then
    redis.call('HSET', K.demand, 'served:' .. fields.priority .. ':' .. unit, time)
  end
  -- As one string, which a client reads many times faster than a list.
  return '{"lease":' .. text .. ',"fields":' .. cjson.encode(fields) .. '}'
end
