-- Counts the messages near the queues' heads that stand for no waiting job, because their job is running or has an
-- earlier message there.
-- KEYS:
--   ...  a unit's queues
-- Returns that number.

local count, seen = 0, {}
for _, queue in ipairs(KEYS) do
  for _, text in ipairs(redis.call('LRANGE', queue, -64, -1)) do
    -- The pattern matches only the fleet's own messages. A bare producer's is always a waiting job, and may be large,
    -- so only the start of each message is searched.
    local id = string.match(string.sub(text, 1, 1500), '^{"body":"%[%[%], {}, {}%]".-"id":"([^"]+)"')
    if id and (seen[id] or redis.call('HGET', K.record .. id, 'state') == 'running') then count = count + 1 end
    seen[id or ''] = true
  end
end
return count
