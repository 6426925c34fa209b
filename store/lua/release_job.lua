-- KEYS: record, log, leases, held, uploads
-- ARGV: lease name, part, token, seconds to keep or 0, a copied input that is still there or ''
redis.call('HDEL', KEYS[4], ARGV[3])
if holds(KEYS[1], ARGV[2], ARGV[3]) then retire(KEYS[1], KEYS[2], KEYS[3], KEYS[5], ARGV[1], ARGV[4], ARGV[5]) end
