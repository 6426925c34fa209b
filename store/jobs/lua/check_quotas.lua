-- Checks whether a key may open another job.
-- ARGV:
--   owner        the key's name
--   quotas_json  its quotas
-- Returns the name of a quota that is reached, or nothing.
-- Uses: _quotas

local owner, quotas_json = ARGV[1], ARGV[2]
return reached_quota(owner, quotas_json)
