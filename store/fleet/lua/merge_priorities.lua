-- Moves messages that have a numeric Celery priority into their plain queue. kombu keeps them in separate lists,
-- which it reads only when every plain queue is empty.
-- KEYS:
--   ...  the plain queues
-- ARGV:
--   ...  the suffixes of kombu's lists for numeric priorities
-- Returns nothing.

for _, queue in ipairs(KEYS) do
  for _, suffix in ipairs(ARGV) do
    for _ = 1, math.min(100, redis.call('LLEN', queue .. suffix)) do redis.call('RPOPLPUSH', queue .. suffix, queue) end
  end
end
