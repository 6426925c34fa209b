-- Counts a failed delivery and schedules the next. After the last backoff it drops the event.
-- ARGV:
--   event  the event's name in the outbox
--   ...    the backoff after each failure, in seconds
-- Returns 1 if there will be another delivery, or nothing.
-- Uses: _clock

local event = ARGV[1]
local copy = K.webhook_event .. event
local wait = redis.call('EXISTS', copy) == 1 and ARGV[1 + redis.call('HINCRBY', copy, 'webhook_tries', 1)]
if not wait then
  redis.call('ZREM', K.outbox, event)
  redis.call('DEL', copy)
  return false
end
redis.call('ZADD', K.outbox, now() + wait, event)
redis.call('EXPIRE', K.outbox, K.outbox_seconds)
return 1
