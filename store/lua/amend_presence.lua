-- Uses: _presence
-- ARGV: worker id, field, value
set_presence(ARGV[1], ARGV[2], ARGV[3])
