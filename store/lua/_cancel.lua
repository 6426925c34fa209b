-- Ends an open job and takes its messages out of their queues. A worker that runs one of its parts publishes the
-- outcome when it stops. If none does, any worker's parent will.
local function cancel_job(id, outcome)
  if not end_job(id, 'cancelled', outcome) then return false end
  local fields, is_running = read_record(id), false
  for _, part in ipairs(parts_with(fields, 'tries')) do
    local lease = {job_id = id, part = part}
    local tag = fields[field_of(lease, 'sent')]
    if tag then
      unsend(tag, fields.task)
      redis.call('HDEL', K.record .. id, field_of(lease, 'sent'))
    end
    if fields[field_of(lease, 'token')] or fields[field_of(lease, 'former')] then
      is_running = is_running or is_leased(id, part)
    else
      drop_lease(lease)
    end
  end
  if fields.invitation then unsend(fields.invitation, fields.task) end
  if not is_running then redis.call('ZADD', K.unpublished, now(), id) end
  return true
end
