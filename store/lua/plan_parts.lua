-- Notes how long a job seems to be, so that other workers may join it.
-- Uses: _record, _messages
-- ARGV: the lease, the recording's seconds, the parts that it should have
local lease = cjson.decode(ARGV[1])
if has_lease(lease) and not has_ended(lease.job_id) then
  redis.call('HSET', K.record .. lease.job_id, 'seconds', ARGV[2])
  redis.call('HSETNX', K.record .. lease.job_id, 'expected', ARGV[3])
  offer_next_part(lease.job_id, read_record(lease.job_id))
end
