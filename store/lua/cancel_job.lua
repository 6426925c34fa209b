-- Uses: _record, _messages, _cancel
-- ARGV: job id, the error as JSON
return cancel_job(ARGV[1], ARGV[2]) and 1 or 0
