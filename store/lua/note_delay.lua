-- Notes that a worker has just spent time on something other than jobs. It keeps the last twenty.
-- ARGV: worker id, what it did, the seconds that it took
local state = K.worker_state .. ARGV[1]
local delays = cjson.decode(redis.call('HGET', state, 'delays') or '[]')
delays[#delays + 1] = {ARGV[2], now() - ARGV[3], now()}
if #delays > 20 then table.remove(delays, 1) end
redis.call('HSET', state, 'delays', cjson.encode(delays))
redis.call('EXPIRE', state, 600)
