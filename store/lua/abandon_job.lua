-- Ends a job whose message Celery dropped, and whose outcome Celery has published itself.
-- ARGV: job id, the error as JSON, the terms of retention, the copied input or ''
local id = ARGV[1]
end_job(id, 'cancelled', ARGV[2])
local state, published = unpack(redis.call('HMGET', K.record .. id, 'state', 'published'))
if state == 'cancelled' and not published and may_publish(id, 0) then
  start_retention({job_id = id, part = 0}, cjson.decode(ARGV[3]), ARGV[4])
end
