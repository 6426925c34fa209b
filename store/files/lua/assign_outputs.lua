-- Gives a job its folder in storage, unless it has one, and notes that the job makes audio there.
-- ARGV:
--   lease_json  the lease
--   folder      the URL of the proposed folder
-- Returns the job's folder, or nothing if the lease is lost.
-- Uses: _leases

local lease_json, folder = ARGV[1], ARGV[2]
local lease = cjson.decode(lease_json)
if not has_lease(lease) then return false end
redis.call('HSETNX', K.record .. lease.job_id, 'outputs', folder)
redis.call('HSET', K.record .. lease.job_id, 'speaks', 1)
return redis.call('HGET', K.record .. lease.job_id, 'outputs')
