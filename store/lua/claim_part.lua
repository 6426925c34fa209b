-- KEYS: record, log, leases, held
-- ARGV: lease name, part, token, lease seconds, holder as JSON, worker name, most tries, the error after those
-- Returns 'missing', 'taken', or the record, whose job may have ended and need only publishing.
local record, part = KEYS[1], 'part:' .. ARGV[2]
if redis.call('EXISTS', record) == 0 then return 'missing' end
if not holds(record, ARGV[2], ARGV[3]) then
  if redis.call('HEXISTS', record, 'published') == 1 then return 'taken' end
  if tonumber(redis.call('ZSCORE', KEYS[3], ARGV[1]) or 0) > now() then return 'taken' end
  -- Tries are counted at the start, because a job that kills its worker reports nothing.
  if tonumber(redis.call('HGET', record, part .. ':tries') or 0) >= tonumber(ARGV[7]) then
    end_job(record, KEYS[2], 'failed', 'error', ARGV[8])
  end
  if not has_ended(record) then
    redis.call('HINCRBY', record, part .. ':tries', 1)
    redis.call('HSET', record, 'state', 'running', part .. ':worker', ARGV[6])
    redis.call('HDEL', record, 'activity', 'activity_progress')
    redis.call('HSETNX', record, 'started', now())
  end
  redis.call('HSET', record, part .. ':token', ARGV[3])
end
redis.call('ZADD', KEYS[3], now() + ARGV[4], ARGV[1])
redis.call('HSET', KEYS[4], ARGV[3], ARGV[5])
redis.call('EXPIRE', KEYS[4], 86400)
return redis.call('HGETALL', record)
