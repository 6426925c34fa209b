-- The queue of producers that wait for admission.

-- Wakes the producer that has waited longest for admission.
local function wake_first_producer()
  local first = redis.call('ZRANGE', K.admission_queue, 0, 0)[1]
  if first then
    redis.call('LPUSH', K.admission_signal .. first, 1)
    redis.call('LTRIM', K.admission_signal .. first, 0, 0)
    redis.call('EXPIRE', K.admission_signal .. first, 10)
  end
end
