-- ARGV: the lease, seconds; 0 seconds gives the lease up, for recovery to find
local lease, seconds = cjson.decode(ARGV[1]), tonumber(ARGV[2])
local held = holds(lease)
if held then redis.call('ZADD', K.leases, 'XX', now() + seconds, name_of(lease)) end
if held and seconds > 0 then
  redis.call('EXPIRE', K.held .. lease.worker_id, 86400)
  return 1
end
if held then redis.call('HDEL', K.record .. lease.job_id, field_of(lease, 'token')) end
redis.call('HDEL', K.held .. lease.worker_id, lease.token)
return 0
