-- Replaces a succeeded job's result with its correction, unless the record has changed since it was read.
-- ARGV:
--   id             the job
--   ended          its `ended` as it was read, which tells it from a later job under the same id
--   old_nonces     its `edit_nonces` as they were read, or ''
--   new_nonces     the same with this edit's
--   result         the corrected result as JSON
--   celery_result  the same as Celery stores it, or '' if this Redis has none
-- Returns 1 if the result is replaced, or else 0.
-- Uses: _clock, _results

local id, ended, old_nonces, new_nonces, result, celery_result = unpack(ARGV)
local record = K.record .. id
local its_end, its_nonces, published = unpack(redis.call('HMGET', record, 'ended', 'edit_nonces', 'published'))
if its_end ~= ended or (its_nonces or '') ~= old_nonces then return 0 end
local time = now()
redis.call('HSET', record, 'result', result, 'edit_nonces', new_nonces, 'edited', time)
if celery_result ~= '' then replace_result(id, time, celery_result) end
-- Workers correct a result at `result_url`, since the caller may not be able to reach it.
if published == 'apart' then redis.call('ZADD', K.stale_results, time, id) end
return 1
