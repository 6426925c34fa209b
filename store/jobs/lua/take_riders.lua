-- Leases a unit's oldest waiting jobs straight from its queues, bypassing Celery.
-- KEYS:
--   ...  the unit's queues, in the order to read them
-- ARGV:
--   template_json  a lease with no job yet
--   terms_json     the terms of the claim, from `Leases`
--   max_jobs       how many jobs to take at most
--   unit_name      the unit
-- Returns a JSON list of what `claim` returns.
-- Uses: _begin_job, _claim, _leases, _state

local template_json, terms_json, max_jobs, unit_name = unpack(ARGV)
local function is_set(value) return value ~= nil and value ~= cjson.null end

-- Returns a message's headers, or nil if the message must go through Celery and can't be a rider.
local function headers_of_rider(text, tasks)
  -- A large message is left to Celery, because parsing it here would block every other client of Redis.
  if #text > 262144 then return nil end
  -- A message that isn't ASCII, as Celery's own are, is no rider: invalid UTF-8 would make the record unreadable.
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

-- Pops the oldest message of the first queue that has one, and leases its job. A bare producer's job gets its record.
-- Returns what `claim` returns, or false if no message waits or the next can't be a rider.
local function take_rider(queues, unit, lease, terms)
  -- A repeated call gets the same job as the first time.
  local earlier_claim = redis.call('HGET', K.worker_leases .. lease.worker_id, lease.token)
  if earlier_claim then return claim(cjson.decode(earlier_claim), terms) end
  for _, queue in ipairs(queues) do
    for _ = 1, 100 do
      local text = redis.call('LINDEX', queue, -1)
      if not text then break end
      local headers = headers_of_rider(text, terms.tasks)
      if not headers then return false end
      local part = tonumber(headers[K.part_header])
      lease.job_id, lease.part = headers.id, part or 0
      local state, tries = unpack(redis.call(
        'HMGET', K.record .. headers.id, 'state', part_field(lease.part, 'tries')))
      -- A job with a failed try is no rider. It may crash the worker again, and cost the jobs beside it their tries.
      if tonumber(tries or 0) > 0 and is_open(state) then return false end
      redis.call('RPOP', queue)
      if not state and not part then
        local priority = string.match(string.sub(queue, #K.queue + 1), '%.(%a+)$') or 'normal'
        -- The record keeps `sent_to`, because its `unit` changes as the job moves, and the message may name no unit.
        begin_job(headers.id, headers.task, unit, priority, 'message', text, 'sent_to', unit)
      end
      local claimed = claim(lease, terms)
      if claimed then return claimed end
    end
  end
  return false
end

local terms = cjson.decode(terms_json)
return claim_many(template_json, tonumber(max_jobs), function(lease)
  return take_rider(KEYS, unit_name, lease, terms)
end)
