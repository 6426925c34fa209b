-- Creates the record of a bare producer's job, unless it has one. No admission limit holds the job back, but from now
-- on it counts towards them.
-- ARGV:
--   id   the job
--   ...  what `begin_job` takes after the id
-- Returns nothing.
-- Uses: _begin_job

local id = ARGV[1]
if redis.call('EXISTS', K.record .. id) == 0 then begin_job(unpack(ARGV)) end
