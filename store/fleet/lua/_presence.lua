-- A worker's presence: the hash that says that the worker is running, and what it has loaded.

-- Sets a field only if the presence exists, since nothing but the worker's parent may create or renew it.
local function set_presence(worker_id, field, value)
  local presence = K.presence .. worker_id
  if redis.call('EXISTS', presence) == 1 then redis.call('HSET', presence, field, value) end
end

-- Whether `holder`, as "worker id/process id", is the current child of a running worker.
local function is_child_alive(holder)
  local worker_id, pid = string.match(holder, '^(.*)/(.*)$')
  return redis.call('HGET', K.presence .. worker_id, 'pid') == pid
end
