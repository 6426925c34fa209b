-- Checking a key's quotas on jobs and audio.
-- Uses: _indexes, _reserved, _usage

-- Returns the name of a quota that keeps the key from opening another job, or nil. A quota of 0 is off. It returns
-- 'reserved_audio' if the daily audio quota is not used up yet, but the key's open jobs may use the rest.
local function reached_quota(owner, quotas_json)
  local quotas = cjson.decode(quotas_json)
  local max_active = quotas.max_active or 0
  if max_active > 0 and redis.call('ZCARD', index_key('open', owner)) >= max_active then return 'max_active' end
  local hours = quotas.audio_hours_per_day or 0
  if hours == 0 then return end
  local left = hours * 3600 - tonumber(redis.call('HGET', todays_usage(), owner) or 0)
  if left <= 0 then return 'audio_hours_per_day' end
  if not quotas.is_live and reserved_audio(owner) >= left then return 'reserved_audio' end
end
