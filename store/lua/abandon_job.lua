-- Ends a job whose message Celery dropped, and whose outcome Celery has published itself.
-- KEYS: record, log, leases, uploads
-- ARGV: the error as JSON, lease name, seconds to keep or 0, the copied input or ''
if end_job(KEYS[1], KEYS[2], 'cancelled', 'error', ARGV[1]) or redis.call('HGET', KEYS[1], 'state') == 'cancelled' then
  retire(KEYS[1], KEYS[2], KEYS[3], KEYS[4], ARGV[2], ARGV[3], ARGV[4])
end
