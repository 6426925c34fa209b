-- Creates or renews a worker's presence. The worker's parent calls this as its heartbeat.
-- KEYS:
--   workers       the set of all workers
--   presence      this worker's presence
--   worker_state  its state
--   commands      its own queue
-- ARGV:
--   worker_id      the worker
--   seconds        how long the presence lasts
--   identity_json  the worker's `Identity`
--   serves_json    the spellings of each unit that it serves
-- Returns the number of workers.
-- Uses: _clock

local workers, presence, worker_state, commands = unpack(KEYS)
local worker_id, seconds, identity_json, serves_json = unpack(ARGV)
local time = now()
redis.call('ZREMRANGEBYSCORE', workers, '-inf', time)
redis.call('ZADD', workers, time + seconds, worker_id)
redis.call('EXPIRE', workers, seconds)
redis.call('HSET', presence, 'worker', identity_json, 'serves', serves_json)
redis.call('EXPIRE', presence, seconds)
redis.call('HSETNX', worker_state, 'began', time)
-- Ten minutes lets the worker's state and commands survive an outage of Redis, yet clears a dead worker's soon.
redis.call('EXPIRE', worker_state, 600)
redis.call('EXPIRE', commands, 600)
return redis.call('ZCARD', workers)
