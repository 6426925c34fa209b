-- Resends, at the head of its queue, each part whose lease has expired or whose message is lost. In `K.leases`, a
-- part with no holder has a negative score: minus the time at which to resend it.
-- ARGV:
--   outage_seconds  the gap since the last call that shows that Redis was down
--   grace_seconds   how long holders then get to renew their leases
-- Returns the seconds until the next part is due.
-- Uses: _clock, _leases, _messages, _record, _state

local outage_seconds, grace_seconds = ARGV[1], ARGV[2]
local time = now()
local last_call, grace_until = unpack(redis.call('HMGET', K.recovery_clock, 'at', 'grace'))
grace_until = tonumber(grace_until or 0)
if grace_until > time or time - (last_call or time) > tonumber(outage_seconds) then
  grace_until = math.max(grace_until, time + grace_seconds)
end
redis.call('HSET', K.recovery_clock, 'at', time, 'grace', grace_until)
redis.call('EXPIRE', K.recovery_clock, K.stale_seconds)

local due = {}
-- In the grace period after an outage, expired leases are spared. Only parts with no holder (score < 0) are due.
local max_score = grace_until > time and 0 or time
for _, name in ipairs(redis.call('ZRANGEBYSCORE', K.leases, -time, max_score, 'LIMIT', 0, 500)) do
  local id, part = string.match(name, '^(.*)/(%d+)$')
  local state, created, tries, published = unpack(redis.call(
    'HMGET', K.record .. id, 'state', 'created', part_field(part, 'tries'), 'published'))
  redis.call('ZREM', K.leases, name)
  if tries and not published then
    -- A part that has used up a try, as when its worker died, is resent at high priority. Others keep their own.
    local urgent = tries ~= '0' or not is_open(state)
    due[#due + 1] = {id = id, part = tonumber(part), created = tonumber(created), urgent = urgent}
  end
end
-- Each part is pushed to the head, so sending the newest first leaves the oldest in front.
table.sort(due, function(one, other)
  if one.created ~= other.created then return one.created > other.created end
  return one.part > other.part
end)
for _, each in ipairs(due) do
  mark_queued_if_unleased(each.id)
  queue_part(each.id, each.part, 'first', each.urgent and 'high' or nil)
end

local next_expiry = redis.call('ZRANGEBYSCORE', K.leases, '(0', '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
local resend_score = redis.call('ZREVRANGEBYSCORE', K.leases, 0, '-inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
local expiry_due = math.max(grace_until, next_expiry or time + 3600)
local resend_due = resend_score and -resend_score or math.huge
return tostring(math.min(expiry_due, resend_due) - time)
