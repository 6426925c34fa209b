-- Replaces the Celery result of an edited job.
-- ARGV:
--   id      the job
--   edited  the time of the edit
--   result  the corrected result, as Celery stores it
-- Returns nothing.
-- Uses: _results

local id, edited, result = unpack(ARGV)
replace_result(id, edited, result)
