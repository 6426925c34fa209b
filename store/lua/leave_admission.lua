-- Uses: _counts
-- ARGV: the id that the job would have had
leave_admission(ARGV[1])
