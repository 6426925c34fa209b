-- Gives some of a worker's leases a new time limit, which its parent enforces. A lease that has ended is skipped.
-- ARGV:
--   worker_id   the worker
--   limit_json  a list of the deadline and the limit in seconds, or of two nulls
--   ...         the leases' tokens
-- Returns nothing.

local worker_id, limit_json = ARGV[1], ARGV[2]
local worker_leases = K.worker_leases .. worker_id
local limit = cjson.decode(limit_json)
for index = 3, #ARGV do
  local text = redis.call('HGET', worker_leases, ARGV[index])
  if text then
    local lease = cjson.decode(text)
    lease.deadline, lease.time_limit = limit[1], limit[2]
    redis.call('HSET', worker_leases, ARGV[index], cjson.encode(lease))
  end
end
