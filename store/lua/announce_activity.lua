-- ARGV: the lease, activity or '', its progress or ''
local lease = cjson.decode(ARGV[1])
if has_lease(lease) and not has_ended(lease.job_id) then
  redis.call('HSET', K.record .. lease.job_id, 'activity', ARGV[2], 'activity_progress', ARGV[3])
end
