-- Counts a delivery that failed, and makes the next one due. After the last it gives up.
-- ARGV: job id, then the seconds to wait after each failure
-- Returns 1 if there will be another.
local id, record = ARGV[1], K.record .. ARGV[1]
local wait = redis.call('EXISTS', record) == 1 and ARGV[1 + redis.call('HINCRBY', record, 'webhook_tries', 1)]
if not wait then
  redis.call('ZREM', K.webhooks, id)
  return false
end
redis.call('ZADD', K.webhooks, now() + wait, id)
return 1
