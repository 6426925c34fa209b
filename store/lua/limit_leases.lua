-- Gives a worker's leases a new time limit, which its parent enforces. One that has ended meanwhile stays ended.
-- ARGV: worker id, the deadline and the limit as a JSON list, then each lease's token
local worker_leases, limit = K.worker_leases .. ARGV[1], cjson.decode(ARGV[2])
for index = 3, #ARGV do
  local text = redis.call('HGET', worker_leases, ARGV[index])
  if text then
    local lease = cjson.decode(text)
    lease.deadline, lease.time_limit = limit[1], limit[2]
    redis.call('HSET', worker_leases, ARGV[index], cjson.encode(lease))
  end
end
