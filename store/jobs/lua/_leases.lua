-- A lease is a table with the fields of `Lease` in leases.py. The job's record holds the lease's fencing token, and
-- `K.leases` holds its expiry time.

-- The lease's member in `K.leases`.
local function lease_name(lease)
  return lease.job_id .. '/' .. lease.part
end

-- The name of one of a part's fields in the record. fields.py lists them.
local function part_field(part, name)
  return 'part:' .. part .. ':' .. name
end

-- The fencing check: whether this lease's token is still the one in the record.
local function has_lease(lease)
  return redis.call('HGET', K.record .. lease.job_id, part_field(lease.part, 'token')) == lease.token
end

-- Whether any worker has the part. A negative score marks a part that has no holder and waits to be resent.
local function is_leased(id, part)
  return tonumber(redis.call('ZSCORE', K.leases, id .. '/' .. part) or 0) > 0
end

local function drop_lease(lease)
  redis.call('HDEL', K.record .. lease.job_id, part_field(lease.part, 'token'))
  redis.call('ZREM', K.leases, lease_name(lease))
end
