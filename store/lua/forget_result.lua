-- Uses: _results
-- ARGV: job id, its present attempt
forget_earlier_result(ARGV[1], ARGV[2])
