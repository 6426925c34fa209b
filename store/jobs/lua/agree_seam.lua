-- Settles where a part begins. The first proposal holds for both neighbouring parts, whose machines may round
-- differently.
-- ARGV:
--   id           the job
--   part_number  the part after the seam
--   proposal     the part's first sample, or -1 if the recording ends before it
-- Returns the agreed sample, or -1.
-- Uses: _state

local id, part_number, proposal = unpack(ARGV)
local record = K.record .. id
local parts = K.parts .. id
local part = tonumber(part_number)
if has_ended(id) then return proposal end
redis.call('HSETNX', parts, 'seam:' .. part, proposal)
local seam = redis.call('HGET', parts, 'seam:' .. part)
-- A seam past the expected parts means that the recording is longer than its header says, so expect more parts.
if seam ~= '-1' and part >= tonumber(redis.call('HGET', record, 'expected') or 0) then
  redis.call('HSET', record, 'expected', part + 1)
end
return seam
