-- Cancels a job whose message Celery dropped. Celery has published that outcome itself, so retention starts at once.
-- ARGV:
--   id              the job
--   error_json      the job's error
--   retention_json  what `start_retention` takes
--   upload          the URL of the job's copied input, or ''
-- Returns nothing.
-- Uses: _end_job, _publishing

local id, error_json, retention_json, upload = unpack(ARGV)
end_job(id, 'cancelled', error_json)
local state, published = unpack(redis.call('HMGET', K.record .. id, 'state', 'published'))
if state == 'cancelled' and not published and may_publish(id, 0) then
  start_retention({job_id = id, part = 0}, cjson.decode(retention_json), upload)
end
