-- Stores and announces many results at once, as Celery's Redis backend does for one.
-- KEYS: Celery's key for each job
-- ARGV: seconds to keep or 0, then each result
for index, key in ipairs(KEYS) do
  if ARGV[1] == '0' then redis.call('SET', key, ARGV[index + 1]) else redis.call('SETEX', key, ARGV[1], ARGV[index + 1]) end
  redis.call('PUBLISH', key, ARGV[index + 1])
end
