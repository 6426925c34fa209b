-- Resends, at the head of its queue, each part whose lease has expired or whose message is gone. A negative score marks
-- a part with no holder, and is minus the time at which to send it.
-- Uses: _record, _messages
-- ARGV: the seconds of silence that show that Redis was away, the seconds that holders then get to renew
-- Returns the seconds until the next is due.
local time = now()
local last, grace = unpack(redis.call('HMGET', K.recovery_clock, 'at', 'grace'))
grace = tonumber(grace or 0)
if grace > time or time - (last or time) > tonumber(ARGV[1]) then grace = math.max(grace, time + ARGV[2]) end
redis.call('HSET', K.recovery_clock, 'at', time, 'grace', grace)
redis.call('EXPIRE', K.recovery_clock, K.demand_seconds)

local due = {}
for _, name in ipairs(redis.call('ZRANGEBYSCORE', K.leases, -time, grace > time and 0 or time, 'LIMIT', 0, 500)) do
  local id, part = string.match(name, '^(.*)/(%d+)$')
  local state, created, tries, published = unpack(redis.call(
    'HMGET', K.record .. id, 'state', 'created', 'part:' .. part .. ':tries', 'published'))
  redis.call('ZREM', K.leases, name)
  if tries and not published then
    -- A part that was put back keeps its priority. One whose worker died goes at high priority.
    local urgent = tries ~= '0' or not is_open(state)
    due[#due + 1] = {id = id, part = tonumber(part), created = tonumber(created), urgent = urgent}
  end
end
table.sort(due, function(one, other)
  if one.created ~= other.created then return one.created > other.created end
  return one.part > other.part
end)
for _, each in ipairs(due) do
  note_if_waiting(each.id)
  queue_part(each.id, each.part, 'first', each.urgent and 'high' or nil)
end

local lapses = redis.call('ZRANGEBYSCORE', K.leases, '(0', '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
local resend = redis.call('ZREVRANGEBYSCORE', K.leases, 0, '-inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
return tostring(math.min(math.max(grace, lapses or time + 3600), resend and -resend or math.huge) - time)
