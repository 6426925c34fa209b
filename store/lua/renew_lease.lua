-- Renews a lease, even an expired one, unless another worker has taken the part. A lost lease stays in the worker's
-- list until it is given up, since its deadline must still kill a child that hangs.
-- ARGV: the lease, seconds; 0 seconds gives the lease up, for recovery to send
local lease, seconds = cjson.decode(ARGV[1]), tonumber(ARGV[2])
local record, worker_leases = K.record .. lease.job_id, K.worker_leases .. lease.worker_id
local token, former, state = unpack(redis.call(
  'HMGET', record, field_of(lease, 'token'), field_of(lease, 'former'), 'state'))
if (token or former) == lease.token then
  redis.call('ZADD', K.leases, seconds > 0 and now() + seconds or -now(), name_of(lease))
  if seconds == 0 then
    redis.call('HDEL', record, field_of(lease, 'token'), field_of(lease, 'former'))
  elseif token and state == 'queued' then
    redis.call('HSET', record, 'state', 'running', 'queued_at', '')
  end
end
if seconds > 0 then redis.call('EXPIRE', worker_leases, K.worker_leases_seconds) else redis.call('HDEL', worker_leases, lease.token) end
return token == lease.token and seconds > 0
