"""The protobuf wire format, for responses that are faster to assemble from bytes than through message objects."""

from functools import lru_cache

VARINT_CONTINUATION_BIT = 0x80  # a smaller value encodes as a single byte
_WIRE_TYPE_LENGTH_DELIMITED = 2


@lru_cache(maxsize=4096)
def encode_field_header(field_number: int, size_bytes: int) -> bytes:
    """Encode the tag of a length-delimited field whose number is below 16, followed by `size_bytes` as a varint."""
    encoded = bytearray([field_number << 3 | _WIRE_TYPE_LENGTH_DELIMITED])
    while size_bytes >= VARINT_CONTINUATION_BIT:
        size_bytes, low_bits = divmod(size_bytes, VARINT_CONTINUATION_BIT)
        encoded.append(VARINT_CONTINUATION_BIT | low_bits)
    return bytes([*encoded, size_bytes])
