-- Leases jobs that have ended with no worker to publish them, as when a job is cancelled in its queue.
-- Uses: _record, _messages, _claim
-- ARGV: a lease with no job yet, the terms
-- Returns what `claim` does, for each.
local lease, terms, claims = cjson.decode(ARGV[1]), cjson.decode(ARGV[2]), {}
local popped = redis.call('ZPOPMIN', K.unpublished, 100)
for index = 1, #popped, 2 do
  local fields = read_whole_record(popped[index])
  lease.job_id, lease.part = popped[index], tonumber(fields.publisher) or parts_with(fields, 'tries')[1]
  if lease.part and not is_open(fields.state) and take_lease(lease, fields, terms) then
    redis.call('ZADD', K.leases, now() + terms.seconds, name_of(lease))
    claims[#claims + 1] = cjson.encode({lease = lease, fields = fields})
  end
end
return claims
