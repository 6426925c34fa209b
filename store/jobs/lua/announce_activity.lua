-- Shows what a running job is doing, such as waiting for a download.
-- ARGV:
--   lease_json  the lease
--   activity    the text to show, or '' for none
--   progress    the activity's progress from 0 to 1, or ''
-- Returns nothing.
-- Uses: _leases, _state

local lease_json, activity, progress = unpack(ARGV)
local lease = cjson.decode(lease_json)
if has_lease(lease) and not has_ended(lease.job_id) then
  redis.call('HSET', K.record .. lease.job_id, 'activity', activity, 'activity_progress', progress)
end
