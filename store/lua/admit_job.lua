-- Accepts a job if no limit is reached and no producer has waited longer. The record and the message are written
-- together, so a producer that dies leaves both or neither. Otherwise the producer keeps its place in the queue.
-- Uses: _counts, _record, _messages, _quotas
-- ARGV: job id, the limits by their counts' names, its arrival or '', seconds to keep its place, the copied input or '',
--       the key's name or '', its quotas, then what `begin_job` takes after the id
-- Returns 'accepted', 'upload lost', 'full', a quota's name, or the counts, with the producers ahead and this one's arrival.
local id, limits, upload = ARGV[1], cjson.decode(ARGV[2]), ARGV[5]
if redis.call('EXISTS', K.record .. id) == 1 then return 'accepted' end
if upload ~= '' and tonumber(redis.call('ZSCORE', K.uploads, upload) or -1) < 0 then return 'upload lost' end
-- The last tenth of Redis's memory is for the results of jobs that are accepted. INFO may be forbidden.
local memory = redis.pcall('INFO', 'memory')
if type(memory) == 'string' and string.find(memory, 'maxmemory_policy:noeviction', 1, true) then
  local function bytes(name) return tonumber(string.match(memory, '\n' .. name .. ':(%d+)') or 0) end
  local most = bytes('maxmemory')
  if most > 0 and bytes('used_memory') - bytes('mem_not_counted_for_evict') > 0.9 * most then return 'full' end
end
local quota = ARGV[6] ~= '' and reached_quota(ARGV[6], ARGV[7])
if quota then return quota end

local time = now()
local arrival = ARGV[3] ~= '' and ARGV[3] or string.format('%.6f', time)
if next(limits) then
  drop_dead_producers()
  redis.call('ZADD', K.admission_queue, arrival, id)
  local ahead = redis.call('ZRANK', K.admission_queue, id)
  local counts = count_jobs(limits.preparing or limits.ready or limits.decoding or limits.finalizing)
  local blocked = ahead > 0
  for name, limit in pairs(limits) do blocked = blocked or counts[name] >= limit end
  if blocked then
    redis.call('ZADD', K.admission_deadlines, time + ARGV[4], id)
    redis.call('EXPIRE', K.admission_queue, 60)
    redis.call('EXPIRE', K.admission_deadlines, 60)
    counts.producers, counts.arrival = ahead, arrival
    return cjson.encode(counts)
  end
end
begin_job(id, unpack(ARGV, 8))
redis.call('HSET', K.record .. id, 'admission_seconds', math.max(0, time - arrival))
-- From here on the record owns its files.
redis.call('ZREM', K.uploads, upload, redis.call('HGET', K.record .. id, 'outputs') or '')
queue_part(id, 0, 'last')
leave_admission(id)
return 'accepted'
