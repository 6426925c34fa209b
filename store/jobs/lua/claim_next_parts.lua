-- Leases a long job's next parts directly, without messages.
-- ARGV:
--   template_json   a lease that names the job, with part -1
--   terms_json      the terms of the claim, from `Leases`
--   max_parts       how many parts to take at most
--   helpers_wanted  1 if idle workers should still come to help
-- Returns a JSON list of what `claim` returns.
-- Uses: _claim

local template_json, terms_json, max_parts, helpers_wanted = unpack(ARGV)
local terms = cjson.decode(terms_json)
return claim_many(template_json, tonumber(max_parts), function(lease)
  return claim(lease, terms, helpers_wanted == '1')
end)
