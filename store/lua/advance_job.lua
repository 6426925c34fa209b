-- Moves a job to its next unit: from the diarizer to the recogniser, or on to a step of `then`. The parts start afresh,
-- and may read the result.
-- Uses: _record, _messages
-- ARGV: the lease, the next unit, the result as JSON, the job's progress, the time spent as JSON, its seconds of the
--       device, the next step's task or '' if this step goes on, the step's usage as JSON
-- Returns nothing if the job has ended or the lease is lost.
local lease = cjson.decode(ARGV[1])
local id, record = lease.job_id, K.record .. lease.job_id
local fields = read_record(id)
if fields.moved_by == lease.token then return 1 end
if not has_lease(lease) or has_ended(id) then return false end
add_costs(id, fields.unit, fields.spent, ARGV[5], ARGV[6])
note_job_cost(id, fields.unit)
withdraw_parts(id, fields)
for field in pairs(fields) do
  if string.find(field, '^part:') then redis.call('HDEL', record, field) end
end
redis.call('HDEL', record, 'last', 'finished', 'invitation')
redis.call('HDEL', K.worker_leases .. lease.worker_id, lease.token)
redis.call('HSET', record, 'moved_by', lease.token, 'parts', 1, 'part:0:tries', 0, 'progress', ARGV[4],
  'state', 'queued', 'queued_at', now(), 'tries', math.max(fields.tries or 0, fields[field_of(lease, 'tries')]))
-- Within a step the seams stay, since a worker that serves both units remembers them.
for _, field in ipairs(redis.call('HKEYS', K.parts .. id)) do
  local is_kept = string.find(field, '^result:') or (ARGV[7] == '' and string.find(field, '^seam:'))
  if not is_kept then redis.call('HDEL', K.parts .. id, field) end
end
if ARGV[7] == '' then
  redis.call('HSET', record, 'advanced', lease.token)
  redis.call('HSET', K.parts .. id, 'earlier', ARGV[3])
else
  local used = cjson.decode(ARGV[8])
  count_job(id, used)
  add_total('audio ' .. fold(fields.unit), used.audio_seconds)
  redis.call('HSET', K.parts .. id, 'result:' .. (fields.step or 0), ARGV[3])
  redis.call('HSET', record, 'step', (fields.step or 0) + 1, 'step_task', ARGV[7])
  redis.call('HDEL', record, 'advanced', 'seconds', 'expected', 'counted')
  if ARGV[7] == 'speechfleet.speak' then redis.call('HSET', record, 'speaks', 1) end
end
-- The next unit's parts have the same numbers again.
redis.call('XADD', K.log .. id, '*', 'advanced', 1)
move_job(id, fields.created, fields.unit, ARGV[2])
queue_part(id, 0, 'last')
redis.call('DEL', K.shared_demand)
return 1
