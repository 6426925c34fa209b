-- Takes an upload for deletion if no job owns it. After that no job can take it over.
-- ARGV:
--   url              the upload
--   max_due_seconds  an upload that is due later than this from now belongs to a job
--   retry_seconds    the time until its deletion is tried again
-- Returns 1 if it was taken, or 0.
-- Uses: _clock

local url, max_due_seconds, retry_seconds = unpack(ARGV)
local due = tonumber(redis.call('ZSCORE', K.uploads, url))
if not due or due > now() + max_due_seconds then return 0 end
redis.call('ZADD', K.uploads, -(now() + retry_seconds), url)
return 1
