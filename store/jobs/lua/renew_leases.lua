-- Renews leases, even expired ones, unless another worker has taken the part. A lost lease stays in the worker's list
-- until it is given up, since its deadline must still kill a child that hangs.
-- ARGV:
--   lease_seconds  the new duration, or 0 to give the leases up so that recovery resends their parts
--   ...            the leases
-- Returns how many leases are still held.
-- Uses: _clock, _leases

local lease_seconds = ARGV[1]
local seconds = tonumber(lease_seconds)
local held = 0
for index = 2, #ARGV do
  local lease = cjson.decode(ARGV[index])
  local record = K.record .. lease.job_id
  local worker_leases = K.worker_leases .. lease.worker_id
  local token, former, state = unpack(redis.call(
    'HMGET', record, part_field(lease.part, 'token'), part_field(lease.part, 'former'), 'state'))
  if (token or former) == lease.token then
    redis.call('ZADD', K.leases, seconds > 0 and now() + seconds or -now(), lease_name(lease))
    if seconds == 0 then
      redis.call('HDEL', record, part_field(lease.part, 'token'), part_field(lease.part, 'former'))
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
