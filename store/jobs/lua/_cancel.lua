-- Cancelling one job.
-- Uses: _clock, _end_job, _leases, _messages, _record

-- Ends an open job and withdraws its messages. A worker that is running one of its parts publishes the outcome when
-- it stops. Otherwise any worker's parent does. Returns false if the job had already ended.
local function cancel_job(id, outcome)
  if not end_job(id, 'cancelled', outcome) then return false end
  local fields = read_record(id)
  local is_running = false
  for _, part in ipairs(parts_with(fields, 'tries')) do
    local lease = {job_id = id, part = part}
    local tag = fields[part_field(lease.part, 'sent')]
    if tag then
      withdraw_message(tag, fields.task)
      redis.call('HDEL', K.record .. id, part_field(lease.part, 'sent'))
    end
    if fields[part_field(lease.part, 'token')] or fields[part_field(lease.part, 'former')] then
      is_running = is_running or is_leased(id, part)
    else
      drop_lease(lease)
    end
  end
  if fields.invitation then withdraw_message(fields.invitation, fields.task) end
  if not is_running then redis.call('ZADD', K.unpublished, now(), id) end
  return true
end
