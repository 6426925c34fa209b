-- Sets one field of a worker's presence, if the worker is present.
-- ARGV:
--   worker_id  the worker
--   field      the field's name
--   value      its new value
-- Returns nothing.
-- Uses: _presence

local worker_id, field, value = unpack(ARGV)
set_presence(worker_id, field, value)
