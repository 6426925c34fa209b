-- Takes a producer that has given up out of the admission queue.
-- ARGV:
--   id  the id that its job would have had
-- Returns nothing.
-- Uses: _counts

local id = ARGV[1]
leave_admission(id)
