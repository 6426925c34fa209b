-- The lease lasts while its holder is its worker's child and that worker is present. So the parent's heartbeat
-- renews it, however long a load holds the child's interpreter.
-- KEYS: the card's lease
-- ARGV: "worker id/process id", the prefix of presence keys
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then
  local worker, pid = string.match(holder, '^(.*)/(.*)$')
  if redis.call('HGET', ARGV[2] .. worker, 'pid') == pid then return 0 end
end
redis.call('SET', KEYS[1], ARGV[1], 'EX', 86400)
return 1
