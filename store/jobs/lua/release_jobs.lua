-- Releases the leases of jobs whose outcomes have been published, and starts their retention.
-- ARGV:
--   retention_json  what `start_retention` takes
--   ...             for each job: its lease, and its copied input if that still exists or ''
-- Returns the ids of the jobs that were deleted or retried while they were being published.
-- Uses: _clock, _leases, _publishing

local retention_json = ARGV[1]
local retention = cjson.decode(retention_json)
local lost = {}
for index = 2, #ARGV, 2 do
  local lease = cjson.decode(ARGV[index])
  redis.call('HDEL', K.worker_leases .. lease.worker_id, lease.token)
  if has_lease(lease) then
    start_retention(lease, retention, ARGV[index + 1])
  else
    -- If the job was retried while this lease's cancelled call still ran, the retry has been waiting. Make it due now.
    if redis.call('HGET', K.record .. lease.job_id, part_field(lease.part, 'former')) == lease.token then
      redis.call('HDEL', K.record .. lease.job_id, part_field(lease.part, 'former'))
      redis.call('ZADD', K.leases, -now(), lease_name(lease))
    end
    lost[#lost + 1] = lease.job_id
  end
end
return lost
