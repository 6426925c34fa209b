-- Sets a field only if the presence exists, since nothing but the worker's parent may create or renew it.
local function set_presence(worker_id, field, value)
  if redis.call('EXISTS', K.presence .. worker_id) == 1 then redis.call('HSET', K.presence .. worker_id, field, value) end
end

-- Whether "worker id/process id" is the child of a worker that is present.
local function is_alive(holder)
  local worker_id, pid = string.match(holder, '^(.*)/(.*)$')
  return redis.call('HGET', K.presence .. worker_id, 'pid') == pid
end
