-- A holder that was late gets its lease back, unless another has taken the part. A lease that is lost stays among
-- the worker's until it is given up, since its deadline must still end a child that hangs.
-- ARGV: the lease, seconds; 0 seconds gives the lease up, for recovery to send
local lease, seconds = cjson.decode(ARGV[1]), tonumber(ARGV[2])
local record, held = K.record .. lease.job_id, K.held .. lease.worker_id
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
if seconds > 0 then redis.call('EXPIRE', held, K.held_seconds) else redis.call('HDEL', held, lease.token) end
return token == lease.token and seconds > 0
