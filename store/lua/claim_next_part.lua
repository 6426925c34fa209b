-- Leases a long job's next part, with no message.
-- Uses: _record, _messages, _claim
-- ARGV: a lease with no part yet, the terms, 1 if an idle worker should still come to help
return claim(cjson.decode(ARGV[1]), cjson.decode(ARGV[2]), ARGV[3] == '1')
