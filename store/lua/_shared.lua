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

local function queue_of(unit, priority)
  return K.queue .. unit .. (priority == 'normal' and '' or '.' .. priority)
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

local function has_lease(lease)
  return redis.call('HGET', K.record .. lease.job_id, field_of(lease, 'token')) == lease.token
end

-- Wakes the producer that has waited longest for admission.
local function wake_first_producer()
  local first = redis.call('ZRANGE', K.admission_queue, 0, 0)[1]
  if first then
    redis.call('LPUSH', K.admission_signal .. first, 1)
    redis.call('LTRIM', K.admission_signal .. first, 0, 0)
    redis.call('EXPIRE', K.admission_signal .. first, 10)
  end
end

-- A job's member in an index. Members sort by unit and then by age.
local function entry_of(id, unit, created)
  return string.format('%s %017.6f %s', fold(unit), created, id)
end

-- An index of all jobs, or of one key's.
local function index_of(name, owner)
  return K.index .. name .. (owner and ':' .. owner or '')
end

local function add_to_index(name, owner, entry)
  redis.call('ZADD', index_of(name), 0, entry)
  if owner then
    redis.call('ZADD', index_of(name, owner), 0, entry)
    redis.call('SADD', K.owners, owner)
  end
end

local function remove_from_index(name, owner, entry)
  redis.call('ZREM', index_of(name), entry)
  if owner then redis.call('ZREM', index_of(name, owner), entry) end
end

-- The one place where a job is accepted. What follows `priority` is more fields and values, in turn.
local function begin_job(id, task, unit, priority, ...)
  local time = string.format('%.6f', now())
  -- A part is open for as long as it has its count of tries.
  redis.call('HSET', K.record .. id, 'format', K.format, 'parts', 1, 'part:0:tries', 0, 'state', 'queued',
    'created', time, 'queued_at', time, 'task', task, 'unit', unit, 'priority', priority, ...)
  local owner = redis.call('HGET', K.record .. id, 'owner')
  add_to_index('open', owner, entry_of(id, unit, time))
  if #id == 36 and string.find(id, '^%x+%-%x+%-%x+%-%x+%-%x+$') then add_to_index('ids', owner, id) end
end

-- A record's `queue_seconds`, with the wait that began at its `queued_at` if that is still going on.
local function seconds_queued(so_far, since)
  return string.format('%.6f', (so_far or 0) + math.max(0, now() - (tonumber(since) or now())))
end

-- Counters are summed here and written as the script ends, since one that ends many jobs adds to the same few.
local sums = {}

local function add_to_sum(key, field, amount)
  if (tonumber(amount) or 0) <= 0 then return end
  sums[key] = sums[key] or {}
  sums[key][field] = (sums[key][field] or 0) + amount
end

-- Every script's reply passes through this.
local function after_writing_sums(reply)
  for key, amounts in pairs(sums) do
    for field, amount in pairs(amounts) do redis.call('HINCRBYFLOAT', key, field, amount) end
    redis.call('EXPIRE', key, key == K.totals and K.demand_seconds or K.usage_seconds)
  end
  return reply
end

local function add_total(field, amount)
  add_to_sum(K.totals, field, amount)
end

local function todays_usage()
  return K.usage .. math.floor(now() / 86400)
end

local function add_usage(owner, unit, name, amount)
  add_to_sum(todays_usage(), (owner or '') .. ' ' .. fold(unit) .. ' ' .. name, amount)
  -- For the key's quota, over all units.
  if name == 'audio_seconds' then add_to_sum(todays_usage(), owner or '', amount) end
end

-- Counts a job that a worker has begun. `used` has its amounts, and without it the job was stopped, and counts the
-- audio that was done. The record keeps what has been counted, so a retry adds only the rest.
local function count_job(id, used)
  local owner, unit, started, unmetered, counted, seconds, progress = unpack(redis.call(
    'HMGET', K.record .. id, 'owner', 'unit', 'started', 'unmetered', 'counted', 'seconds', 'progress'))
  if unmetered or not started then return end
  used, counted = used or {audio_seconds = (seconds or 0) * (progress or 0)}, cjson.decode(counted or '{}')
  used.jobs = 1
  for name, amount in pairs(used) do
    add_usage(owner, unit, name, amount - (counted[name] or 0))
    counted[name] = math.max(amount, counted[name] or 0)
  end
  redis.call('HSET', K.record .. id, 'counted', cjson.encode(counted))
end

-- The one place where a job gets its outcome. `used` is as `count_job` takes it.
local function end_job(id, state, outcome, used)
  local record = K.record .. id
  local was, so_far, since, progress, unit, created, admitted, webhook, owner = unpack(redis.call('HMGET', record,
    'state', 'queue_seconds', 'queued_at', 'progress', 'unit', 'created', 'admission_seconds', 'webhook', 'owner'))
  if not is_open(was) then return false end
  count_job(id, used)
  local queued = seconds_queued(so_far, since)
  redis.call('HSET', record, 'state', state, state == 'succeeded' and 'result' or 'error', outcome, 'ended', now(),
    'queue_seconds', queued, 'progress', state == 'succeeded' and 1 or progress or 0,
    'activity', '', 'activity_progress', '', 'queued_at', '')
  redis.call('XADD', K.log .. id, '*', 'ended', state)
  local entry = entry_of(id, unit, created)
  remove_from_index('open', owner, entry)
  add_to_index(state, owner, entry)
  if progress then
    redis.call('SREM', K.finishing, id)
    if state == 'succeeded' then redis.call('DEL', K.parts .. id) end
  end
  add_total('jobs ' .. fold(unit) .. ' ' .. state, 1)
  add_total('seconds ' .. fold(unit) .. ' queue', queued)
  add_total('seconds ' .. fold(unit) .. ' admission', admitted)
  if webhook then
    redis.call('HDEL', record, 'webhook_tries')
    redis.call('ZADD', K.webhooks, now(), id)
    redis.call('EXPIRE', K.webhooks, K.demand_seconds)
  end
  wake_first_producer()
  return true
end

-- Of the parts of a job that has ended, the first to ask publishes its outcome.
local function may_publish(id, part)
  redis.call('HSETNX', K.record .. id, 'publisher', part)
  return tonumber(redis.call('HGET', K.record .. id, 'publisher')) == part
end

local function drop_lease(lease)
  redis.call('HDEL', K.record .. lease.job_id, field_of(lease, 'token'))
  redis.call('ZREM', K.leases, name_of(lease))
end

-- Notes that the outcome is published, and starts the job's retention. `terms` has its seconds, or 0 for ever, and
-- says where Celery's result is.
local function start_retention(lease, terms, upload)
  redis.call('HSET', K.record .. lease.job_id, 'published', terms.results)
  drop_lease(lease)
  local outputs, state, task, speaks = unpack(redis.call(
    'HMGET', K.record .. lease.job_id, 'outputs', 'state', 'task', 'speaks'))
  speaks = speaks or task == 'speechfleet.speak'
  if outputs and state == 'succeeded' then
    -- Only speech keeps a file. Another job's folder has the references of its speakers.
    redis.call('ZADD', K.uploads, now(), outputs .. (speaks and 'sentences/' or ''))
    outputs = speaks and outputs
  end
  if upload ~= '' and state == 'succeeded' then redis.call('ZADD', K.uploads, now(), upload) end
  if terms.seconds > 0 then
    if outputs then redis.call('ZADD', K.uploads, now() + terms.seconds, outputs) end
    for _, key in ipairs({K.record, K.log, K.parts}) do redis.call('EXPIRE', key .. lease.job_id, terms.seconds) end
    if upload ~= '' and state ~= 'succeeded' then redis.call('ZADD', K.uploads, now() + terms.seconds, upload) end
  end
end
