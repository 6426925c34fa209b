-- Goes on with a long job, without a message.
-- Uses: _record, _wake, _claim
-- ARGV: a lease with no part yet, the terms, 1 if an idle worker should still come to help
return claim(cjson.decode(ARGV[1]), cjson.decode(ARGV[2]), ARGV[3] == '1')
