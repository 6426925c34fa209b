-- Schedules the deletion of files that were written after their job was deleted, or finished by another worker.
-- ARGV: job id, the folder
local outputs, state, published = unpack(redis.call('HMGET', K.record .. ARGV[1], 'outputs', 'state', 'published'))
if not outputs and is_open(state) then
  -- Redis has lost its last writes, and the part will come again.
  redis.call('HSET', K.record .. ARGV[1], 'outputs', ARGV[2])
elseif outputs ~= ARGV[2] then
  redis.call('ZADD', K.uploads, now(), ARGV[2])
elseif state == 'succeeded' and published then
  redis.call('ZADD', K.uploads, now(), outputs .. 'sentences/')
end
