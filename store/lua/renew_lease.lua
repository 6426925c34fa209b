-- A holder that was late gets its lease back, unless another has taken the part.
-- ARGV: the lease, seconds; 0 seconds gives the lease up, for recovery to send
local lease, seconds = cjson.decode(ARGV[1]), tonumber(ARGV[2])
if holds(lease) then
  redis.call('ZADD', K.leases, seconds > 0 and now() + seconds or -now(), name_of(lease))
  if seconds > 0 then
    redis.call('EXPIRE', K.held .. lease.worker_id, K.held_seconds)
    return 1
  end
  redis.call('HDEL', K.record .. lease.job_id, field_of(lease, 'token'))
end
redis.call('HDEL', K.held .. lease.worker_id, lease.token)
return 0
