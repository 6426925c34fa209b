-- KEYS: workers, presence, worker state, the worker's own queue
-- ARGV: worker id, seconds to last, the presence as JSON, each unit's spellings as JSON
local time = now()
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', time)
redis.call('ZADD', KEYS[1], time + ARGV[2], ARGV[1])
redis.call('EXPIRE', KEYS[1], ARGV[2])
redis.call('HSET', KEYS[2], 'worker', ARGV[3], 'serves', ARGV[4])
redis.call('EXPIRE', KEYS[2], ARGV[2])
redis.call('HSETNX', KEYS[3], 'began', time)
-- These outlast an outage of Redis, but not the worker by long.
redis.call('EXPIRE', KEYS[3], 600)
redis.call('EXPIRE', KEYS[4], 600)
