-- The outbox of webhooks that wait for delivery.
-- Uses: _clock

-- Copies an ended job's record to the outbox if its webhook is owed, so that no retry or delete changes what is sent.
local function move_to_outbox(id)
  if redis.call('ZREM', K.webhooks, id) == 0 then return end
  local ended = redis.call('HGET', K.record .. id, 'ended')
  if not ended then return end
  local event = ended .. ' ' .. id
  local listed = redis.call('HGETALL', K.record .. id)
  for index = 1, #listed, 2 do redis.call('HSET', K.webhook_event .. event, listed[index], listed[index + 1]) end
  redis.call('EXPIRE', K.webhook_event .. event, K.outbox_seconds)
  redis.call('ZADD', K.outbox, now(), event)
  redis.call('EXPIRE', K.outbox, K.outbox_seconds)
end
