-- The names of units and their queues. These functions must agree with their Python versions.

-- Folds case and underscores, so that all spellings of a unit compare equal, as `fold_unit` in contract/names.py does.
local function fold_unit(unit)
  return (string.gsub(string.lower(unit), '_', '-'))
end

local function queue_name(unit, priority)
  return K.queue .. unit .. (priority == 'normal' and '' or '.' .. priority)
end
