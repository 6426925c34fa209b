-- Counts the messages at the queues' heads that stand for no waiting job: their job is running, or has another there.
-- KEYS: a unit's queues
local count, seen = 0, {}
for _, queue in ipairs(KEYS) do
  for _, text in ipairs(redis.call('LRANGE', queue, -64, -1)) do
    -- A bare producer's message may be large, and is a job of its own.
    local id = string.match(string.sub(text, 1, 1500), '^{"body":"%[%[%], {}, {}%]".-"id":"([^"]+)"')
    if id and (seen[id] or redis.call('HGET', K.record .. id, 'state') == 'running') then count = count + 1 end
    seen[id or ''] = true
  end
end
return count
