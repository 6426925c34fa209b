-- Cancels a bare producer's job that no worker has seen: takes its message out of the queue, and gives it a record.
-- KEYS:
--   queue  the list that holds the message
-- ARGV:
--   message     the queue's entry, exactly
--   error_json  the job's error
--   id          the job
--   ...         what `begin_job` takes after the id
-- Returns 1, or 0 if the message was gone or the job had ended.
-- Uses: _begin_job, _cancel

local queue = KEYS[1]
local message, error_json, id = unpack(ARGV, 1, 3)
if redis.call('LREM', queue, -1, message) == 0 then return 0 end
if redis.call('EXISTS', K.record .. id) == 0 then begin_job(unpack(ARGV, 3)) end
return cancel_job(id, error_json) and 1 or 0
