-- Records that a worker has just spent time on something other than jobs. The last twenty such delays are kept.
-- ARGV:
--   worker_id  the worker
--   cause      what it was doing
--   seconds    how long that took
-- Returns nothing.
-- Uses: _clock

local worker_id, cause, seconds = unpack(ARGV)
local state = K.worker_state .. worker_id
local delays = cjson.decode(redis.call('HGET', state, 'delays') or '[]')
delays[#delays + 1] = {cause, now() - seconds, now()}
if #delays > 20 then table.remove(delays, 1) end
redis.call('HSET', state, 'delays', cjson.encode(delays))
redis.call('EXPIRE', state, 600)
