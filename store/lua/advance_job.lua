-- Moves a job from its first unit to its second. The parts start afresh, and may read the first unit's result.
-- Uses: _record, _messages
-- ARGV: the lease, the second unit, the first's result as JSON, the job's progress, the time spent as JSON,
--       its seconds of the device
-- Returns nothing if the job has ended or the lease is lost.
local lease = cjson.decode(ARGV[1])
local id, record = lease.job_id, K.record .. lease.job_id
local fields = read_record(id)
if fields.advanced == lease.token then return 1 end
if not has_lease(lease) or has_ended(id) then return false end
add_costs(id, fields.unit, fields.spent, ARGV[5], ARGV[6])
note_job_cost(id, fields.unit)
withdraw_parts(id, fields)
for field in pairs(fields) do
  if string.find(field, '^part:') then redis.call('HDEL', record, field) end
end
redis.call('HDEL', record, 'last', 'finished', 'invitation')
redis.call('HDEL', K.worker_leases .. lease.worker_id, lease.token)
redis.call('HSET', record, 'advanced', lease.token, 'parts', 1, 'part:0:tries', 0, 'progress', ARGV[4],
  'state', 'queued', 'queued_at', now(), 'tries', math.max(fields.tries or 0, fields[field_of(lease, 'tries')]))
-- The seams stay, since a worker that serves both units remembers them.
for _, field in ipairs(redis.call('HKEYS', K.parts .. id)) do
  if not string.find(field, '^seam:') then redis.call('HDEL', K.parts .. id, field) end
end
redis.call('HSET', K.parts .. id, 'earlier', ARGV[3])
-- The log so far only says which of the first unit's parts had finished.
redis.call('XADD', K.log .. id, '*', 'advanced', 1)
move_job(id, fields.created, fields.unit, ARGV[2])
queue_part(id, 0, 'last')
redis.call('DEL', K.shared_demand)
return 1
