-- Leasing a part of a job to a worker. `terms` is the table that `Leases` in leases.py sends with every claim.
-- Uses: _clock, _end_job, _leases, _messages, _publishing, _record, _state, _units

-- Picks a long job's next part: the first queued one with no failed try, or else a new one if more are expected.
local function next_part(id, fields)
  if not is_open(fields.state) then return nil end
  for _, part in ipairs(parts_with(fields, 'sent')) do
    if fields[part_field(part, 'tries')] == '0' then
      withdraw_message(fields[part_field(part, 'sent')], fields.task)
      return part
    end
  end
  local part = tonumber(fields.parts)
  if fields.last or part >= tonumber(fields.expected or 0) then return nil end
  fields.parts = tostring(part + 1)
  fields[part_field(part, 'tries')] = '0'
  redis.call('HSET', K.record .. id, 'parts', part + 1, part_field(part, 'tries'), 0)
  return part
end

-- Adds to the job's `delays` whatever kept this worker from jobs while the job was queued, such as loading a unit.
local function note_delays(lease, fields)
  local since = tonumber(fields.queued_at)
  if not since or now() - since < 0.2 then return end
  local began, listed = unpack(redis.call('HMGET', K.worker_state .. lease.worker_id, 'began', 'delays'))
  local spans = cjson.decode(listed or '[]')
  local delays = cjson.decode(fields.delays or '{}')
  spans[#spans + 1] = {'not yet running', 0, tonumber(began or 0)}
  for _, span in ipairs(spans) do
    local cause, from, to = span[1], span[2], span[3]
    local seconds = to - math.max(from, since)
    if seconds >= 0.1 then delays[cause] = (delays[cause] or 0) + seconds end
  end
  if next(delays) then redis.call('HSET', K.record .. lease.job_id, 'delays', cjson.encode(delays)) end
end

-- Writes the lease's token to the record, and updates `fields` to match. Returns false if the part can't be leased.
local function take_lease(lease, fields, terms)
  local id = lease.job_id
  local record = K.record .. lease.job_id
  local name = lease_name(lease)
  local tag = fields[part_field(lease.part, 'sent')]
  local tries = tonumber(fields[part_field(lease.part, 'tries')])
  if tag then
    redis.call('ZREM', K.sent, tag)
    redis.call('HDEL', record, part_field(lease.part, 'sent'))
  end
  -- A part with an expired lease still counts as leased. Only recovery frees it, since only recovery knows whether the
  -- holder died or Redis was down.
  if fields.published or not tries or is_leased(id, lease.part) then return false end
  -- A job from a newer release gets a lease of one second with no holder, after which recovery queues it again.
  if tonumber(fields.format) > tonumber(K.format) or not terms.tasks[fields.task] then
    redis.call('HSET', record, 'activity', terms.too_new)
    redis.call('ZADD', K.leases, now() + 1, name)
    return false
  end
  -- A try is counted when it is claimed, because a job that kills its worker can't report the failure afterwards.
  if tries >= terms.tries and end_job(id, 'failed', terms.crashed) then fields.state = 'failed' end
  if not is_open(fields.state) then
    -- A job that has ended is leased only to publish its outcome.
    if may_publish(id, lease.part) then
      redis.call('HSET', record, part_field(lease.part, 'token'), lease.token)
      return true
    end
    drop_lease(lease)
    return false
  end
  fields.state = 'running'
  fields[part_field(lease.part, 'tries')] = tostring(tries + 1)
  note_delays(lease, fields)
  fields.queue_seconds = seconds_queued(fields.queue_seconds, fields.queued_at)
  redis.call('HSET', record, 'state', 'running', 'started', fields.started or now(), 'queued_at', '',
    'queue_seconds', fields.queue_seconds, 'worker', terms.worker, part_field(lease.part, 'token'), lease.token,
    part_field(lease.part, 'tries'), tries + 1, 'activity', '', 'activity_progress', '')
  if fields.progress then redis.call('SREM', K.finishing, id) end
  if fields.expected then invite_helper(id, fields) end
  return true
end

-- Leases a part, or the job's next part if `lease.part` is -1. With `helpers_wanted` the queue doesn't count as
-- served, so idle workers still come to it. Returns JSON with the lease, the record's fields and the part's saved
-- values, or false if there is nothing to run. Only a claim of part 0 includes the request.
local function claim(lease, terms, helpers_wanted)
  local id = lease.job_id
  local time = now()
  local presence = K.presence .. lease.worker_id
  local worker_leases = K.worker_leases .. lease.worker_id
  local fields = lease.part == 0 and read_whole_record(id) or read_record(id)
  if not fields.state then return false end
  if lease.part < 0 then
    -- A repeated claim gets the same part as the first time.
    local earlier_claim = redis.call('HGET', worker_leases, lease.token)
    lease.part = earlier_claim and cjson.decode(earlier_claim).part or next_part(id, fields)
    if not lease.part then return false end
  end
  local is_held = fields[part_field(lease.part, 'token')] == lease.token
  if not is_held and not take_lease(lease, fields, terms) then return false end
  redis.call('ZADD', K.leases, time + terms.seconds, lease_name(lease))
  local lease_json = cjson.encode(lease)
  redis.call('HSET', worker_leases, lease.token, lease_json)
  redis.call('EXPIRE', worker_leases, K.worker_leases_seconds)
  local warm, idle_until = unpack(redis.call('HMGET', presence, 'warm', 'idle_until'))
  if idle_until then redis.call('HDEL', presence, 'idle_until') end
  local unit = fold_unit(fields.unit)
  if not helpers_wanted and string.find(warm or '', ',' .. unit .. ',', 1, true) then
    redis.call('HSET', K.demand, 'served:' .. fields.priority .. ':' .. unit, time)
  end
  local values = fields[part_field(lease.part, 'pieces')] and redis.call('HGET', K.parts .. id, lease.part) or ''
  -- The reply is one JSON string, which a client parses many times faster than a Redis array.
  return '{"lease":' .. lease_json .. ',"fields":' .. cjson.encode(fields) .. ',"values":[' .. values .. ']}'
end

-- Calls `claim_one` with up to `count` copies of a template lease, each with its own token, until a call gives
-- nothing. Returns the claims as a JSON list.
local function claim_many(template_json, count, claim_one)
  local claims = {}
  for number = 1, count do
    local lease = cjson.decode(template_json)
    lease.token = lease.token .. '-' .. number
    claims[number] = claim_one(lease) or nil
    if not claims[number] then break end
  end
  return '[' .. table.concat(claims, ',') .. ']'
end
