-- Records how long a job seems to be, so that other workers can join it.
-- ARGV:
--   lease_json      the lease
--   seconds         the recording's length
--   expected_parts  the number of parts that this length gives
-- Returns nothing.
-- Uses: _leases, _messages, _record, _state

local lease_json, seconds, expected_parts = unpack(ARGV)
local lease = cjson.decode(lease_json)
if has_lease(lease) and not has_ended(lease.job_id) then
  redis.call('HSET', K.record .. lease.job_id, 'seconds', seconds)
  redis.call('HSETNX', K.record .. lease.job_id, 'expected', expected_parts)
  invite_helper(lease.job_id, read_record(lease.job_id))
end
