-- The audio that open jobs reserve of their key's daily quota, so that queued jobs can't pass it.
-- Uses: _indexes

local function reserved_audio(owner)
  return tonumber(redis.call('HGET', K.reserved, owner) or 0)
end

-- Call this when a job has entered the index of open jobs.
local function reserve_audio(owner, seconds)
  if not seconds then return end
  redis.call('HINCRBY', K.reserved, owner, seconds)
  redis.call('EXPIRE', K.reserved, K.stale_seconds)
end

-- Call this when a job has left that index. A key with no open job starts afresh, in case Redis has lost a write.
local function release_audio(owner, seconds)
  if not seconds then return end
  local left = redis.call('HINCRBY', K.reserved, owner, '-' .. seconds)
  if left <= 0 or redis.call('EXISTS', index_key('open', owner)) == 0 then redis.call('HDEL', K.reserved, owner) end
end
