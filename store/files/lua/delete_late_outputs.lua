-- Schedules the deletion of files that were written after their job was deleted, or finished by another worker.
-- ARGV:
--   id      the job
--   folder  the URL of the folder that the files are in
-- Returns nothing.
-- Uses: _clock, _state

local id, folder = ARGV[1], ARGV[2]
local outputs, state, published = unpack(redis.call('HMGET', K.record .. id, 'outputs', 'state', 'published'))
if not outputs and is_open(state) then
  -- An open job with no folder means that Redis lost recent writes. The part will run again, so restore the folder.
  redis.call('HSET', K.record .. id, 'outputs', folder)
elseif outputs ~= folder then
  redis.call('ZADD', K.uploads, now(), folder)
elseif state == 'succeeded' and published then
  redis.call('ZADD', K.uploads, now(), outputs .. 'sentences/')
end
