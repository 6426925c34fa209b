-- Deletes the Celery result of a retried job's earlier attempts.
-- ARGV:
--   id       the job
--   attempt  the time of its last retry
-- Returns nothing.
-- Uses: _results

local id, attempt = ARGV[1], ARGV[2]
forget_earlier_result(id, attempt)
