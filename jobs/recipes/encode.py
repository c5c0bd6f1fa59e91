"""An encoder for command.toml: each product's name as a JDK-serialized String."""

import base64
import json
import struct
import sys


def serialize_java_string(text: str) -> bytes:
    # Java's modified UTF-8 encodes each UTF-16 code unit separately, and NUL as two bytes.
    units = (chr(unit) for (unit,) in struct.iter_unpack(">H", text.encode("utf-16-be")))
    data = "".join(units).encode("utf-8", "surrogatepass").replace(b"\0", b"\xc0\x80")
    return b"\xac\xed\x00\x05t" + struct.pack(">H", len(data)) + data


for line in sys.stdin:
    values = [serialize_java_string(item["row"]["name"]) for item in json.loads(line)]
    replies = [{"base64": base64.b64encode(value).decode()} for value in values]
    print(json.dumps(replies), flush=True)
