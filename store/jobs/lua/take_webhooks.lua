-- Takes the events to deliver now. A due event first moves from the outbox to its receiver's queue, so that no call
-- looks at the backlog of a receiver that has no room. A taken event is back in the outbox, with minus the time at which
-- it is due again in case its taker dies.
-- ARGV:
--   in_progress_json  the caller's unfinished deliveries, counted by receiver
--   max_in_progress   how many a receiver may have
--   lease_seconds     the time until a taken event is due again
-- Returns a list of events, each with its receiver.
-- Uses: _clock, _webhooks

local in_progress_json, max_in_progress, lease_seconds = unpack(ARGV)
local in_progress = cjson.decode(in_progress_json)
local MAX_MOVED = 500
local time = now()

for _, id in ipairs(redis.call('ZRANGE', K.webhooks, 0, MAX_MOVED - 1)) do move_to_outbox(id) end

for _, event in ipairs(redis.call('ZRANGEBYSCORE', K.outbox, -time, time + 1e-3, 'LIMIT', 0, MAX_MOVED)) do
  local owner, host = unpack(redis.call('HMGET', K.webhook_event .. event, 'owner', 'webhook'))
  local receiver = (owner or '') .. ' ' .. (host or '')
  redis.call('ZREM', K.outbox, event)
  redis.call('RPUSH', K.receiver_queue .. receiver, event)
  redis.call('SADD', K.receivers, receiver)
  redis.call('EXPIRE', K.receiver_queue .. receiver, K.outbox_seconds)
  redis.call('EXPIRE', K.receivers, K.outbox_seconds)
end

local taken = {}
for _, receiver in ipairs(redis.call('SMEMBERS', K.receivers)) do
  for _ = 1, max_in_progress - (in_progress[receiver] or 0) do
    local event = redis.call('LPOP', K.receiver_queue .. receiver)
    if not event then break end
    redis.call('ZADD', K.outbox, -(time + lease_seconds), event)
    taken[#taken + 1] = {event, receiver}
  end
  if redis.call('EXISTS', K.receiver_queue .. receiver) == 0 then redis.call('SREM', K.receivers, receiver) end
end
if #taken > 0 then redis.call('EXPIRE', K.outbox, K.outbox_seconds) end
return taken
