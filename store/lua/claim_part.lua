-- Takes the lease on the part that a Celery message was for.
-- Uses: _record, _messages, _claim
-- ARGV: the lease, the terms, the message's delivery tag, the error of a job that Celery was told to revoke
-- The lease now brings the job back after a crash. kombu would also do so while it runs, if it is slow.
redis.call('HDEL', K.unacked, ARGV[3])
redis.call('ZREM', K.unacked_index, ARGV[3])
local lease = cjson.decode(ARGV[1])
if redis.call('EXISTS', K.revoked .. lease.job_id) == 1 then end_job(lease.job_id, 'cancelled', ARGV[4]) end
return claim(lease, cjson.decode(ARGV[2]))
