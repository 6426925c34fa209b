-- Counts a delivery that failed, and makes the next one due. After the last it gives up.
-- ARGV: the event, then the seconds to wait after each failure
-- Returns 1 if there will be another.
local event, copy = ARGV[1], K.webhook_event .. ARGV[1]
local wait = redis.call('EXISTS', copy) == 1 and ARGV[1 + redis.call('HINCRBY', copy, 'webhook_tries', 1)]
if not wait then
  redis.call('ZREM', K.outbox, event)
  redis.call('DEL', copy)
  return false
end
redis.call('ZADD', K.outbox, now() + wait, event)
return 1
