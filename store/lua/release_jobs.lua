-- ARGV: the terms of retention, then for each job its lease and a copied input that is still there or ''
-- Returns the jobs that were deleted or retried while they were published.
local terms, overtaken = cjson.decode(ARGV[1]), {}
for index = 2, #ARGV, 2 do
  local lease = cjson.decode(ARGV[index])
  redis.call('HDEL', K.worker_leases .. lease.worker_id, lease.token)
  if has_lease(lease) then
    start_retention(lease, terms, ARGV[index + 1])
  else
    -- A retry may be waiting for this lease to end.
    if redis.call('HGET', K.record .. lease.job_id, field_of(lease, 'former')) == lease.token then
      redis.call('HDEL', K.record .. lease.job_id, field_of(lease, 'former'))
      redis.call('ZADD', K.leases, -now(), name_of(lease))
    end
    overtaken[#overtaken + 1] = lease.job_id
  end
end
return overtaken
