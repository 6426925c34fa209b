-- Closes a part of a long job. The one that completes the job keeps its lease, to build and commit the outcome.
-- Uses: _record, _wake
-- ARGV: the lease, 'middle', 'last' or 'beyond' the recording's end, the time spent as JSON, its seconds of the device
-- Returns the number of parts once all are finished, 0 until then, and -1 if the job has ended or the lease is lost.
local lease, place = cjson.decode(ARGV[1]), ARGV[2]
local id, record = lease.job_id, K.record .. lease.job_id
if not holds(lease) or has_ended(id) then return -1 end
if place == 'last' then redis.call('HSET', record, 'last', lease.part) end
if place ~= 'beyond' and redis.call('HSETNX', K.parts .. id, 'finished:' .. lease.part, 1) == 1 then
  redis.call('HINCRBY', record, 'finished', 1)
  redis.call('XADD', K.log .. id, '*', 'part', lease.part, 'finished', 1)
end
local fields = read_record(id)
if place ~= 'beyond' and fields.last and tonumber(fields.finished) > tonumber(fields.last) then
  return fields.last + 1
end
add_costs(id, fields.unit, fields.spent, ARGV[3], ARGV[4])
redis.call('HSET', record, 'tries', math.max(fields.tries or 0, fields[field_of(lease, 'tries')]))
drop_lease(lease)
redis.call('HDEL', K.held .. lease.worker_id, lease.token)
for _, field in ipairs({'tries', 'strikes', 'pieces', 'share', 'sent'}) do
  redis.call('HDEL', record, field_of(lease, field))
end
-- Some part of an open job is always leased or queued, or recovery would not know of the job.
if place == 'middle' and tonumber(fields.parts) == lease.part + 1 then
  redis.call('HSET', record, 'parts', lease.part + 2, 'part:' .. lease.part + 1 .. ':tries', 0)
  wake(id, lease.part + 1, 'first')
end
note_if_waiting(id)
return 0
