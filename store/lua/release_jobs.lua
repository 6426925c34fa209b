-- ARGV: seconds to keep or 0, then for each job its lease and a copied input that is still there or ''
for index = 2, #ARGV, 2 do
  local lease = cjson.decode(ARGV[index])
  redis.call('HDEL', K.held .. lease.worker_id, lease.token)
  if holds(lease) then retire(lease, ARGV[1], ARGV[index + 1]) end
end
