-- Gives a job its folder in storage, unless it has one.
-- ARGV: the lease, a folder's URL
-- Returns the job's folder, or nothing if the lease is lost.
local lease = cjson.decode(ARGV[1])
if not has_lease(lease) then return false end
redis.call('HSETNX', K.record .. lease.job_id, 'outputs', ARGV[2])
return redis.call('HGET', K.record .. lease.job_id, 'outputs')
