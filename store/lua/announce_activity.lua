-- KEYS: record
-- ARGV: part, token, activity or '', its progress or ''
if holds(KEYS[1], ARGV[1], ARGV[2]) and not has_ended(KEYS[1]) then
  redis.call('HSET', KEYS[1], 'activity', ARGV[3], 'activity_progress', ARGV[4])
end
