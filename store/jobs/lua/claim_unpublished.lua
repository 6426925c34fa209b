-- Leases up to 100 jobs that ended with no worker to publish them, as when a job is cancelled in its queue.
-- ARGV:
--   template_json  a lease with no job yet
--   terms_json     the terms of the claim, from `Leases`
-- Returns a list with each job's lease and record, as JSON.
-- Uses: _claim, _clock, _leases, _record, _state

local template_json, terms_json = ARGV[1], ARGV[2]
local lease = cjson.decode(template_json)
local terms = cjson.decode(terms_json)
local claims = {}
local popped = redis.call('ZPOPMIN', K.unpublished, 100)
for index = 1, #popped, 2 do
  local fields = read_whole_record(popped[index])
  lease.job_id = popped[index]
  lease.part = tonumber(fields.publisher) or parts_with(fields, 'tries')[1]
  if lease.part and not is_open(fields.state) and take_lease(lease, fields, terms) then
    redis.call('ZADD', K.leases, now() + terms.seconds, lease_name(lease))
    claims[#claims + 1] = cjson.encode({lease = lease, fields = fields})
  end
end
return claims
