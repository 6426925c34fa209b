-- ARGV: job id, the error as JSON
return end_job(ARGV[1], 'cancelled', ARGV[2]) and 1 or 0
