-- Moves a job to its next unit: from the diarizer to the recogniser, from there to the `pii` unit, or on to a step of
-- `then`. The job's parts start afresh, and may read the result so far.
-- ARGV:
--   lease_json      the lease
--   next_unit       the unit that runs next
--   result_json     this unit's result, which is encrypted if it is a transcript for the `pii` unit
--   progress        the job's progress, from 0 to 1
--   spent           the part's timings as JSON, or ''
--   device_seconds  the part's device time, or ''
--   next_task       the next step's task, or '' if the same task continues on the next unit
--   used_json       the usage of the task, or '' if its own unit is still to come, as after the diarizer
-- Returns 1, or nothing if the job has ended or the lease is lost.
-- Uses: _clock, _costs, _counters, _leases, _messages, _record, _state, _units, _usage, _withdraw

local lease_json, next_unit, result_json, progress, spent, device_seconds, next_task, used_json = unpack(ARGV)
local lease = cjson.decode(lease_json)
local id = lease.job_id
local record = K.record .. lease.job_id
local fields = read_record(id)
if fields.moved_by == lease.token then return 1 end
if not has_lease(lease) or has_ended(id) then return false end
add_costs(id, fields.unit, fields.spent, spent, device_seconds)
update_job_cost(id, fields.unit)
withdraw_parts(id, fields)
for field in pairs(fields) do
  if string.find(field, '^part:') then redis.call('HDEL', record, field) end
end
redis.call('HDEL', record, 'last', 'finished', 'invitation')
redis.call('HDEL', K.worker_leases .. lease.worker_id, lease.token)
redis.call('HSET', record, 'moved_by', lease.token, 'parts', 1, 'part:0:tries', 0, 'progress', progress,
  'state', 'queued', 'queued_at', now(), 'tries', math.max(fields.tries or 0, fields[part_field(lease.part, 'tries')]))
local is_diarized = used_json == ''
-- Delete the old parts' data, but keep the steps' results. The recogniser keeps the diarizer's seams too, since a
-- worker that serves both units has them cached.
for _, field in ipairs(redis.call('HKEYS', K.parts .. id)) do
  local is_kept = string.find(field, '^result:') or (is_diarized and string.find(field, '^seam:'))
  if not is_kept then redis.call('HDEL', K.parts .. id, field) end
end
if not is_diarized then
  local used = cjson.decode(used_json)
  count_usage(id, used)
  add_total('audio ' .. fold_unit(fields.unit), used.audio_seconds)
  redis.call('HDEL', record, 'seconds', 'expected', 'used')
end
if next_task == '' then
  redis.call('HSET', record, is_diarized and 'advanced' or 'transcribed', lease.token)
  redis.call('HSET', K.parts .. id, 'earlier', result_json)
else
  redis.call('HSET', K.parts .. id, 'result:' .. (fields.step or 0), result_json)
  redis.call('HSET', record, 'step', (fields.step or 0) + 1, 'step_task', next_task)
  redis.call('HDEL', record, 'advanced', 'transcribed', 'counted')
end
-- Readers of the log must know that part numbers start from 0 again.
redis.call('XADD', K.log .. id, '*', 'advanced', 1)
move_job(id, fields.created, fields.unit, next_unit)
queue_part(id, 0, 'last')
redis.call('DEL', K.shared_demand)
return 1
