-- Moves up to 100 owed webhooks to the outbox.
-- Returns nothing.
-- Uses: _webhooks

for _, id in ipairs(redis.call('ZRANGE', K.webhooks, 0, 99)) do move_to_outbox(id) end
