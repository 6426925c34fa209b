-- KEYS: record, log
-- ARGV: the error as JSON
return end_job(KEYS[1], KEYS[2], 'cancelled', 'error', ARGV[1]) and 1 or 0
