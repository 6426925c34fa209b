-- Cancels the job of a bare producer's message that no worker has seen, which first gives the job its record.
-- Uses: _record, _messages, _cancel
-- KEYS: the message's queue
-- ARGV: the message, the error as JSON, the job's id, then what `begin_job` takes after it
if redis.call('LREM', KEYS[1], -1, ARGV[1]) == 0 then return 0 end
if redis.call('EXISTS', K.record .. ARGV[3]) == 0 then begin_job(unpack(ARGV, 3)) end
return cancel_job(ARGV[3], ARGV[2]) and 1 or 0
