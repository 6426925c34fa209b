-- Leases the part that a Celery message names.
-- ARGV:
--   lease_json          the lease
--   terms_json          the terms of the claim, from `Leases`
--   delivery_tag        the message's tag in kombu
--   revoked_error_json  the job's error, in case Celery was told to revoke it
-- Returns what `claim` returns.
-- Uses: _claim, _end_job

local lease_json, terms_json, delivery_tag, revoked_error_json = unpack(ARGV)
-- From now on the lease recovers the job after a crash. kombu must forget the message, or it would restore it while a
-- slow job still runs.
redis.call('HDEL', K.unacked, delivery_tag)
redis.call('ZREM', K.unacked_index, delivery_tag)
local lease = cjson.decode(lease_json)
if redis.call('EXISTS', K.revoked .. lease.job_id) == 1 then end_job(lease.job_id, 'cancelled', revoked_error_json) end
return claim(lease, cjson.decode(terms_json))
