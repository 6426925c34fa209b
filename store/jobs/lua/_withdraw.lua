-- Taking a job away from the workers and the queues, before it is retried, moved or deleted.
-- Uses: _leases, _messages, _record

-- Drops every lease on the job and withdraws its messages.
local function withdraw_parts(id, fields)
  for _, part in ipairs(parts_with(fields, 'tries')) do
    local lease = {job_id = id, part = part}
    local tag = fields[part_field(lease.part, 'sent')]
    drop_lease(lease)
    if tag then withdraw_message(tag, fields.task) end
  end
  if fields.invitation then withdraw_message(fields.invitation, fields.task) end
  redis.call('SREM', K.finishing, id)
  redis.call('ZREM', K.unpublished, id)
end
