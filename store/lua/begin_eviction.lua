-- Consumes an eviction lease. If the fleet can spare this copy, it stops counting as warm in the same step, so two
-- workers can't both evict the last copies that `min_warm` needs.
-- KEYS: the command's lease, this worker's presence, workers, holds
-- ARGV: token, ",unit,", copies to keep, 1 if a hold keeps one too
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
redis.call('DEL', KEYS[1])
local unit, keep = ARGV[2], tonumber(ARGV[3])
if keep == 0 and ARGV[4] == '1' then
  for _, hold in ipairs(redis.call('ZRANGEBYSCORE', KEYS[4], now(), '+inf')) do
    if ',' .. string.match(hold, '^[^/]*') .. ',' == unit then keep = 1 end
  end
end
if keep > 0 then
  local others = 0
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', KEYS[3], now(), '+inf')) do
    local warm = K.presence .. id ~= KEYS[2] and redis.call('HGET', K.presence .. id, 'warm')
    if warm and string.find(warm, unit, 1, true) then others = others + 1 end
  end
  if others < keep then return 0 end
end
local warm = redis.call('HGET', KEYS[2], 'warm') or ''
local first, last = string.find(warm, unit, 1, true)
if first then redis.call('HSET', KEYS[2], 'warm', string.sub(warm, 1, first) .. string.sub(warm, last + 1)) end
return 1
