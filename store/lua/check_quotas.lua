-- Uses: _quotas
-- ARGV: a key's name, its quotas as JSON
return reached_quota(ARGV[1], ARGV[2])
