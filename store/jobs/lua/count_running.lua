-- Counts the messages near the queues' heads that stand for no waiting job, because their job is running or has an
-- earlier message there.
-- KEYS:
--   ...  a unit's queues
-- Returns that number.

local count, seen = 0, {}
for _, queue in ipairs(KEYS) do
  for _, text in ipairs(redis.call('LRANGE', queue, -64, -1)) do
    -- Only the fleet's own messages match. A bare producer's may be large, and is always a job of its own.
    local id = string.match(string.sub(text, 1, 1500), '^{"body":"%[%[%], {}, {}%]".-"id":"([^"]+)"')
    if id and (seen[id] or redis.call('HGET', K.record .. id, 'state') == 'running') then count = count + 1 end
    seen[id or ''] = true
  end
end
return count
