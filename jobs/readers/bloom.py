"""Reads a Bloom filter that preheat publishes. It has no false negatives.

    products = Filter(redis.Redis(), "product-ids")
    if not products.may_exist(product_id):
        raise NotFound

Pass an id in its canonical form: 7, not 007, and a UUID in lower case with hyphens.
"""

from hashlib import sha256
from typing import Any

# One script reads the header and the bits, so that the filter cannot be replaced between the reads.
_BIT_ITERATOR_LUA = """
local function for_each_bit(key, visit)
  local header = redis.call('GETRANGE', key, 0, 63)
  local bit_count, hash_count, watermark = string.match(header, '^bloom1 (%d+) (%d+) (%S+)')
  if not bit_count then return end
  for index = 0, hash_count - 1 do
    visit(key, 512 + math.fmod(ARGV[1] + index * ARGV[2], bit_count))
  end
  return watermark
end
"""
_LOOKUP_LUA = """
local found = 1
local watermark = for_each_bit(KEYS[1], function(key, bit) found = found * redis.call('GETBIT', key, bit) end)
return {found, watermark or '-'}
"""
_INSERT_LUA = """
for _, filter_key in ipairs(KEYS) do
  for_each_bit(filter_key, function(key, bit) redis.call('SETBIT', key, bit, 1) end)
end
"""


def _compute_hashes(row_id: int | str) -> list[int]:
    digest = sha256(str(row_id).encode()).digest()
    return [int.from_bytes(digest[:6], "big"), int.from_bytes(digest[6:12], "big")]


class Filter:
    """`client` is a redis-py client, for one server or a cluster."""

    def __init__(self, client: Any, key: str) -> None:
        hash_tag, closing_brace, _ = key.partition("{")[2].partition("}")
        slot_tag = hash_tag if hash_tag and closing_brace else key
        # The published filter, and the one that preheat is building.
        self._keys = [key, f"preheat:{{{slot_tag}}}:bloom-next"]
        self._lookup_script = client.register_script(_BIT_ITERATOR_LUA + _LOOKUP_LUA)
        self._insert_script = client.register_script(_BIT_ITERATOR_LUA + _INSERT_LUA)

    def may_exist(self, row_id: int | str) -> bool:
        """True for every existing id, for ids newer than the filter, and for every id if the filter is missing."""
        found, watermark = self._lookup_script(self._keys[:1], _compute_hashes(row_id))
        return bool(found) or (watermark not in ("-", b"-") and int(row_id) > int(watermark))

    def add(self, row_id: int | str) -> None:
        """With `application_adds`, call this before committing a new row, and again after.

        The second call updates a filter whose build started between the two calls.
        """
        self._insert_script(self._keys, _compute_hashes(row_id))
