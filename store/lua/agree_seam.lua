-- The first to propose where a part begins decides it for both neighbours, whose machines may round differently.
-- ARGV: job id, the part, its first sample or -1 if the recording ends before it
-- Returns what was agreed.
local record, parts, part = K.record .. ARGV[1], K.parts .. ARGV[1], tonumber(ARGV[2])
if has_ended(ARGV[1]) then return ARGV[3] end
redis.call('HSETNX', parts, 'seam:' .. part, ARGV[3])
local seam = redis.call('HGET', parts, 'seam:' .. part)
-- The recording may be longer than its header says.
if seam ~= '-1' and part >= tonumber(redis.call('HGET', record, 'expected') or 0) then
  redis.call('HSET', record, 'expected', part + 1)
end
return seam
