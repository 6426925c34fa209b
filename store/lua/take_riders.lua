-- Leases a unit's oldest waiting jobs.
-- Uses: _record, _messages, _claim
-- KEYS: the unit's queues, in the order to read them
-- ARGV: a lease with no job yet, the terms, the most jobs to take, the unit
-- Returns a JSON list of what `claim` gives.
local function is_set(value) return value ~= nil and value ~= cjson.null end

-- A message's headers, or nil if the message must go through Celery and can't be a rider.
local function headers_of_rider(text, tasks)
  -- Reading a large message would hold up everyone who uses this Redis.
  if #text > 262144 then return nil end
  -- Bytes that aren't UTF-8 would make the record unreadable. Celery itself writes only ASCII.
  if string.find(text, '[\128-\255]') then return nil end
  local is_json, message = pcall(cjson.decode, text)
  if not is_json or type(message) ~= 'table' or message['content-type'] ~= 'application/json' then return nil end
  local headers = message.headers
  if type(headers) ~= 'table' or type(headers.id) ~= 'string' or not tasks[headers.task or ''] then return nil end
  if #headers.id == 0 or #headers.id > tonumber(K.max_id_characters) then return nil end
  local part = headers[K.part_header]
  if is_set(part) and not (type(part) == 'number' and part % 1 == 0 and part >= -1 and part <= 1e6) then return nil end
  if is_set(headers.eta) or is_set(headers.expires) or is_set(headers.compression) then return nil end
  if redis.call('EXISTS', K.revoked .. headers.id) == 1 then return nil end
  return headers
end

-- Pops the oldest message of the first queue that has one, and leases its job. A bare producer's gets its record.
-- `lease` has no job yet. Returns what `claim` does, or false if no message waits or the next is not for riding.
local function take_rider(queues, unit, lease, terms)
  local before = redis.call('HGET', K.worker_leases .. lease.worker_id, lease.token)
  if before then return claim(cjson.decode(before), terms) end
  for _, queue in ipairs(queues) do
    for _ = 1, 100 do
      local text = redis.call('LINDEX', queue, -1)
      if not text then break end
      local headers = headers_of_rider(text, terms.tasks)
      if not headers then return false end
      local part = tonumber(headers[K.part_header])
      lease.job_id, lease.part = headers.id, part or 0
      local state, tries = unpack(redis.call('HMGET', K.record .. headers.id, 'state', field_of(lease, 'tries')))
      -- A job that has been in a crash runs alone, so that it can't use up its neighbours' tries.
      if tonumber(tries or 0) > 0 and is_open(state) then return false end
      redis.call('RPOP', queue)
      if not state and not part then
        local priority = string.match(string.sub(queue, #K.queue + 1), '%.(%a+)$') or 'normal'
        -- `unit` changes as the job moves, and the message may name none.
        begin_job(headers.id, headers.task, unit, priority, 'message', text, 'sent_to', unit)
      end
      local claimed = claim(lease, terms)
      if claimed then return claimed end
    end
  end
  return false
end

local terms = cjson.decode(ARGV[2])
return claim_many(ARGV[1], tonumber(ARGV[3]), function(lease) return take_rider(KEYS, ARGV[4], lease, terms) end)
