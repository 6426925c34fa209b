-- Ends a job whose message Celery dropped, and whose outcome Celery has published itself.
-- ARGV: job id, the error as JSON, seconds to keep or 0, the copied input or ''
local id = ARGV[1]
if end_job(id, 'cancelled', ARGV[2]) or redis.call('HGET', K.record .. id, 'state') == 'cancelled' then
  retire({job_id = id, part = 0}, ARGV[3], ARGV[4])
end
