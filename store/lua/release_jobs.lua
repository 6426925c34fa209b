-- ARGV: the terms of retention, then for each job its lease and a copied input that is still there or ''
-- Returns the jobs that were deleted while they were published.
local terms, deleted = cjson.decode(ARGV[1]), {}
for index = 2, #ARGV, 2 do
  local lease = cjson.decode(ARGV[index])
  redis.call('HDEL', K.worker_leases .. lease.worker_id, lease.token)
  if has_lease(lease) then
    start_retention(lease, terms, ARGV[index + 1])
  elseif redis.call('EXISTS', K.record .. lease.job_id) == 0 then
    deleted[#deleted + 1] = lease.job_id
  end
end
return deleted
