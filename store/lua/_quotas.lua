-- The name of a quota that keeps this key from opening another job, if there is one. `quotas` is JSON, and 0 is off.
local function reached_quota(owner, quotas)
  quotas = cjson.decode(quotas)
  local most = quotas.max_active or 0
  if most > 0 and redis.call('ZCARD', index_of('open', owner)) >= most then return 'max_active' end
  local hours = quotas.audio_hours_per_day or 0
  if hours > 0 and tonumber(redis.call('HGET', todays_usage(), owner) or 0) >= hours * 3600 then
    return 'audio_hours_per_day'
  end
end
