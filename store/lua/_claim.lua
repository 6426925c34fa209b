-- The job's first waiting part that was in no crash. Otherwise a new part, if the job may have more.
local function next_part(id, fields)
  if not is_open(fields.state) then return nil end
  for _, part in ipairs(parts_with(fields, 'sent')) do
    if fields['part:' .. part .. ':tries'] == '0' then
      unsend(fields['part:' .. part .. ':sent'], fields.task)
      return part
    end
  end
  local part = tonumber(fields.parts)
  if fields.last or part >= tonumber(fields.expected or 0) then return nil end
  fields.parts, fields['part:' .. part .. ':tries'] = tostring(part + 1), '0'
  redis.call('HSET', K.record .. id, 'parts', part + 1, 'part:' .. part .. ':tries', 0)
  return part
end

-- Notes what the job's worker did, other than jobs, while the job waited.
local function note_delays(lease, fields)
  local since = tonumber(fields.queued_at)
  if not since or now() - since < 0.2 then return end
  local began, listed = unpack(redis.call('HMGET', K.worker_state .. lease.worker_id, 'began', 'delays'))
  local spans, delays = cjson.decode(listed or '[]'), cjson.decode(fields.delays or '{}')
  spans[#spans + 1] = {'not yet running', 0, tonumber(began or 0)}
  for _, span in ipairs(spans) do
    local seconds = span[3] - math.max(span[2], since)
    if seconds >= 0.1 then delays[span[1]] = (delays[span[1]] or 0) + seconds end
  end
  if next(delays) then redis.call('HSET', K.record .. lease.job_id, 'delays', cjson.encode(delays)) end
end

local function take_lease(lease, fields, terms)
  local id, record, name = lease.job_id, K.record .. lease.job_id, name_of(lease)
  local tag, tries = fields[field_of(lease, 'sent')], tonumber(fields[field_of(lease, 'tries')])
  if tag then
    redis.call('ZREM', K.sent, tag)
    redis.call('HDEL', record, field_of(lease, 'sent'))
  end
  -- Only recovery ends a lease that ran out, because only it knows whether Redis was away.
  if fields.published or not tries or is_leased(id, lease.part) then return false end
  if tonumber(fields.format) > tonumber(K.format) or not terms.tasks[fields.task] then
    redis.call('HSET', record, 'activity', terms.too_new)
    redis.call('ZADD', K.leases, now() + 1, name)
    return false
  end
  -- Tries are counted at the start, because a job that kills its worker reports nothing.
  if tries >= terms.tries and end_job(id, 'failed', terms.crashed) then fields.state = 'failed' end
  if not is_open(fields.state) then
    if may_publish(id, lease.part) then return redis.call('HSET', record, field_of(lease, 'token'), lease.token) end
    drop_lease(lease)
    return false
  end
  fields.state, fields[field_of(lease, 'tries')] = 'running', tostring(tries + 1)
  note_delays(lease, fields)
  fields.queue_seconds = seconds_queued(fields.queue_seconds, fields.queued_at)
  redis.call('HSET', record, 'state', 'running', 'started', fields.started or now(), 'queued_at', '',
    'queue_seconds', fields.queue_seconds, 'worker', terms.worker, field_of(lease, 'token'), lease.token,
    field_of(lease, 'tries'), tries + 1, 'activity', '', 'activity_progress', '')
  if fields.progress then redis.call('SREM', K.finishing, id) end
  if fields.expected then offer_next_part(id, fields) end
  return true
end

-- Takes a lease, on the job's next part if the lease names none. `terms` has the lease's seconds, the worker's name,
-- the most tries, and the error after those. With `unseen`, the queue does not count as served. Returns the lease, the
-- record and the part's decoded values, or false if there is nothing to do. Only a claim of part 0 has the request.
local function claim(lease, terms, unseen)
  local id, time = lease.job_id, now()
  local presence, worker_leases = K.presence .. lease.worker_id, K.worker_leases .. lease.worker_id
  local fields = (lease.part == 0 and read_whole_record or read_record)(id)
  if not fields.state then return false end
  if lease.part < 0 then
    local before = redis.call('HGET', worker_leases, lease.token)
    lease.part = before and cjson.decode(before).part or next_part(id, fields)
    if not lease.part then return false end
  end
  if fields[field_of(lease, 'token')] ~= lease.token and not take_lease(lease, fields, terms) then return false end
  redis.call('ZADD', K.leases, time + terms.seconds, name_of(lease))
  local text = cjson.encode(lease)
  redis.call('HSET', worker_leases, lease.token, text)
  redis.call('EXPIRE', worker_leases, K.worker_leases_seconds)
  local warm, idle_until = unpack(redis.call('HMGET', presence, 'warm', 'idle_until'))
  if idle_until then redis.call('HDEL', presence, 'idle_until') end
  local unit = fold(fields.unit)
  if not unseen and string.find(warm or '', ',' .. unit .. ',', 1, true) then
    redis.call('HSET', K.demand, 'served:' .. fields.priority .. ':' .. unit, time)
  end
  local values = fields[field_of(lease, 'pieces')] and redis.call('HGET', K.parts .. id, lease.part) or ''
  -- As one string, which a client reads many times faster than a list.
  return '{"lease":' .. text .. ',"fields":' .. cjson.encode(fields) .. ',"values":[' .. values .. ']}'
end

-- Calls `claim_one` with up to `count` copies of the blank lease, each with a token of its own, until it gives nothing.
local function claim_many(blank, count, claim_one)
  local claims = {}
  for number = 1, count do
    local lease = cjson.decode(blank)
    lease.token = lease.token .. '-' .. number
    claims[number] = claim_one(lease) or nil
    if not claims[number] then break end
  end
  return '[' .. table.concat(claims, ',') .. ']'
end
