-- Consumes an eviction command's lease. If the fleet can spare this copy of the unit, the copy stops counting as warm
-- at once, so two workers can't both evict the last copies that `min_warm` needs.
-- KEYS:
--   lease     the command's lease
--   presence  this worker's presence
--   workers   the set of all workers
--   holds     the set of holds
-- ARGV:
--   token           the command's token
--   unit            the folded unit, as ",unit,"
--   min_copies      the copies that must stay in the fleet
--   respects_holds  1 if a hold also keeps one copy
-- Returns 1 if the worker may evict the unit, or 0.
-- Uses: _clock

local lease, presence, workers, holds = unpack(KEYS)
local token, unit, min_copies, respects_holds = unpack(ARGV)
if redis.call('GET', lease) ~= token then return 0 end
redis.call('DEL', lease)
local keep = tonumber(min_copies)
if keep == 0 and respects_holds == '1' then
  for _, hold in ipairs(redis.call('ZRANGEBYSCORE', holds, now(), '+inf')) do
    if ',' .. string.match(hold, '^[^/]*') .. ',' == unit then keep = 1 end
  end
end
if keep > 0 then
  local others = 0
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', workers, now(), '+inf')) do
    local warm = K.presence .. id ~= presence and redis.call('HGET', K.presence .. id, 'warm')
    if warm and string.find(warm, unit, 1, true) then others = others + 1 end
  end
  if others < keep then return 0 end
end
local warm = redis.call('HGET', presence, 'warm') or ''
local first, last = string.find(warm, unit, 1, true)
if first then redis.call('HSET', presence, 'warm', string.sub(warm, 1, first) .. string.sub(warm, last + 1)) end
return 1
