-- Applies an action to each key that still has the expected value: a TTL in ms, 0 to persist, or -1 to unlink.
-- ARGV is a value or digest, and an action, for each key. `strings` is those of the keys, or false for hashes.
-- The reply is a bit mask of the keys that matched, with the first key in the lowest bit.
local mask, bit, call, keys, args = 0, 1, redis.call, KEYS, ARGV
for i = 1, #keys do
  local key, value, action = keys[i], args[2 * i - 1], args[2 * i]
  if strings and strings[i] == value or not strings and is_hash_equal(key, value) then
    if action == '0' then
      call('PERSIST', key)
    elseif action == '-1' then
      call('UNLINK', key)
    else
      call('PEXPIRE', key, action)
    end
    mask = mask + bit
  end
  bit = bit * 2
end
return mask
