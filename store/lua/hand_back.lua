-- Puts a job back unfinished, at the head of its queue. With a delay, its lease runs on with no holder, and
-- recovery sends it when that ends.
-- Uses: _wake
-- ARGV: the lease, seconds of delay, 1 to take back its try, 1 to count a strike, then fields and values in turn
local lease = cjson.decode(ARGV[1])
local id, record = lease.job_id, K.record .. lease.job_id
redis.call('HDEL', K.held .. lease.worker_id, lease.token)
if not holds(lease) then return end
redis.call('HDEL', record, field_of(lease, 'token'))
if not has_ended(id) then
  redis.call('HSET', record, 'state', 'queued', 'queued_at', now(), 'activity_progress', '', unpack(ARGV, 5))
  redis.call('HINCRBY', record, 'strikes', ARGV[4])
  local tries = redis.call('HINCRBY', record, field_of(lease, 'tries'), 0 - ARGV[3])
  if tries == 0 and redis.call('HEXISTS', record, 'progress') == 0 then
    redis.call('HDEL', record, 'started', field_of(lease, 'worker'))
  end
end
if tonumber(ARGV[2]) > 0 then
  redis.call('ZADD', K.leases, now() + ARGV[2], name_of(lease))
else
  redis.call('ZREM', K.leases, name_of(lease))
  wake(id, lease.part, 'first')
  redis.call('DEL', K.board)
end
