-- Cancels one job.
-- ARGV:
--   id          the job
--   error_json  the job's error
-- Returns 1, or 0 if the job had already ended.
-- Uses: _cancel

local id, error_json = ARGV[1], ARGV[2]
return cancel_job(id, error_json) and 1 or 0
