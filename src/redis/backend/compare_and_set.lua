-- Writes a value if the key is missing or has the expected content. Returns 1 if it was written.
-- ARGV is the type, the value, its TTL in ms, and the expectation: 'missing', 'other_type', or 'value' and that value.
local key, new_type, expected = KEYS[1], ARGV[1], ARGV[4]
local stored_type = redis.call('TYPE', key).ok
if stored_type == new_type then
  if expected ~= 'value' then return 0 end
  if new_type == 'string' and redis.call('gET', key) ~= ARGV[5] then return 0 end
  if new_type == 'hash' and not is_hash_equal(key, ARGV[5]) then return 0 end
elseif stored_type ~= 'none' and expected ~= 'other_type' then
  return 0
end
if new_type == 'string' then
  redis.call('SET', key, ARGV[2], 'PX', ARGV[3])
  return 1
end
-- Redis checks a script against `maxmemory` only at its first write, so that write must be one that allocates.
redis.call('SET', key, '', 'PX', 1000)
redis.call('UNLINK', key)
local fields = unpack_hash(ARGV[2])
for i = 1, #fields, 1000 do
  redis.call('HSET', key, unpack(fields, i, math.min(i + 999, #fields)))
end
redis.call('PEXPIRE', key, ARGV[3])
return 1
