-- Renews leases, even expired ones, unless another worker has taken the part. A lost lease stays in the worker's
-- list until it is given up, since its deadline must still kill a child that hangs.
-- ARGV: seconds, then each lease; 0 seconds gives the leases up, for recovery to send
-- Returns how many are still held.
local seconds, held = tonumber(ARGV[1]), 0
for index = 2, #ARGV do
  local lease = cjson.decode(ARGV[index])
  local record, worker_leases = K.record .. lease.job_id, K.worker_leases .. lease.worker_id
  local token, former, state = unpack(redis.call(
    'HMGET', record, field_of(lease, 'token'), field_of(lease, 'former'), 'state'))
  if (token or former) == lease.token then
    redis.call('ZADD', K.leases, seconds > 0 and now() + seconds or -now(), name_of(lease))
    if seconds == 0 then
      redis.call('HDEL', record, field_of(lease, 'token'), field_of(lease, 'former'))
    elseif token then
      held = held + 1
      if state == 'queued' then redis.call('HSET', record, 'state', 'running', 'queued_at', '') end
    end
  end
  if seconds == 0 then
    redis.call('HDEL', worker_leases, lease.token)
  elseif index == 2 then
    redis.call('EXPIRE', worker_leases, K.worker_leases_seconds)
  end
end
return held
