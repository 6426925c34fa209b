-- Accepts jobs in order, until a limit is reached or another producer has waited longer. A record and its message are
-- written together, so a producer that dies leaves both or neither. If the first job is held back, it keeps its place
-- in the admission queue.
-- ARGV:
--   limits_json    the admission limits, by the names of their counts
--   first_arrival  when the first job joined the admission queue, or ''
--   place_seconds  how long that job keeps its place without another call
--   owner          the key's name, or ''
--   ...            for each job: its id, its copied input or '', its folder or '', its quotas, the number of values
--                  that `begin_job` takes after the id, and those values
-- Returns how many jobs were accepted. If none was, it returns 'upload lost', 'full', a quota's name, or the counts
-- as JSON, with the number of producers ahead and this producer's arrival time.
-- Uses: _begin_job, _clock, _counts, _messages, _quotas

local limits_json, first_arrival, place_seconds, owner = unpack(ARGV, 1, 4)
local limits = cjson.decode(limits_json)
-- The approximate size of a job's record, message and index entries, without its spec.
local JOB_BYTES = 2000
-- How far the script's clock advances after each job, since queues and indexes order jobs by time. Accepting a job
-- really takes longer than this, so the clock never runs ahead of Redis's.
local TICK_SECONDS = 5e-6

-- The memory left for new jobs. The last tenth of maxmemory is kept for accepted jobs' results. There is no limit if
-- Redis has no maxmemory, may evict keys, or forbids INFO.
local function free_bytes()
  local memory = redis.pcall('INFO', 'memory')
  if type(memory) ~= 'string' or not string.find(memory, 'maxmemory_policy:noeviction', 1, true) then
    return math.huge
  end
  local function bytes(name)
    local _, last = string.find(memory, '\n' .. name .. ':', 1, true)
    return last and tonumber(string.match(memory, '^%d+', last + 1)) or 0
  end
  local max_bytes = bytes('maxmemory')
  if max_bytes == 0 then return math.huge end
  return 0.9 * max_bytes - bytes('used_memory') + bytes('mem_not_counted_for_evict')
end

local free = free_bytes()
local counts

local function is_at_limit()
  counts = counts or count_jobs(limits.preparing or limits.ready or limits.decoding or limits.finalizing)
  for name, limit in pairs(limits) do
    if counts[name] >= limit then return true end
  end
end

-- Puts the first job in the admission queue. Returns the counts as JSON if it must wait there.
local function wait_in_queue(id, arrival)
  drop_dead_producers()
  redis.call('ZADD', K.admission_queue, arrival, id)
  local ahead = redis.call('ZRANK', K.admission_queue, id)
  if not is_at_limit() and ahead == 0 then return end
  redis.call('ZADD', K.admission_deadlines, now() + place_seconds, id)
  redis.call('EXPIRE', K.admission_queue, 60)
  redis.call('EXPIRE', K.admission_deadlines, 60)
  counts.producers, counts.arrival = ahead, arrival
  return cjson.encode(counts)
end

-- Accepts the job whose arguments are ARGV[at] to ARGV[last], or returns why not. Only the first job has a place in
-- the admission queue, so the others give way to every waiting producer.
local function admit(at, last, is_first)
  local id, upload, folder, quotas = unpack(ARGV, at, at + 3)
  if redis.call('EXISTS', K.record .. id) == 1 then return end
  if upload ~= '' and tonumber(redis.call('ZSCORE', K.uploads, upload) or -1) < 0 then return 'upload lost' end
  if free < 0 then return 'full' end
  local quota = owner ~= '' and reached_quota(owner, quotas)
  if quota then return quota end
  local arrival = is_first and first_arrival ~= '' and first_arrival
  if next(limits) then
    if is_first then
      local waiting = wait_in_queue(id, arrival or string.format('%.6f', now()))
      if waiting then return waiting end
    elseif is_at_limit() or redis.call('EXISTS', K.admission_queue) == 1 then
      return 'busy'
    end
    counts.active, counts.backlog = counts.active + 1, counts.backlog + 1
  end
  begin_job(id, unpack(ARGV, at + 5, last))
  if arrival then redis.call('HSET', K.record .. id, 'admission_seconds', math.max(0, now() - arrival)) end
  -- The record now owns the job's files, so they are no longer due for deletion.
  if upload ~= '' or folder ~= '' then redis.call('ZREM', K.uploads, upload, folder) end
  queue_part(id, 0, 'last')
  if is_first and (arrival or next(limits)) then leave_admission(id) end
  free = free - JOB_BYTES
  for index = at, last do free = free - #ARGV[index] end
  advance_clock(TICK_SECONDS)
end

local accepted, at = 0, 5
while at <= #ARGV do
  local last = at + 4 + ARGV[at + 4]
  local refusal = admit(at, last, accepted == 0)
  if refusal then return accepted > 0 and accepted or refusal end
  accepted, at = accepted + 1, last + 1
end
return accepted
