"""The binary format of a block: one month of one measure at one cell. Equal input always encodes to equal bytes.

A block consists of:

1. the CRC-32 of the remaining bytes;
2. a format byte;
3. a provisional byte, followed by a bitmap of the hours if it is PARTIALLY_PROVISIONAL;
4. the payload, compressed with pcodec: the float32 values (FORMAT_FLOAT), or their LinearQuantization
   (FORMAT_QUANTIZED).
"""

import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate, groupby, repeat
from operator import itemgetter
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from pcodec import ChunkConfig, ModeSpec
from pcodec.standalone import simple_compress, simple_decompress_into

from common.errors import DataLoss
from weather_service.domain.series import BoolArray, DecodedBlock, FloatArray
from weather_service.storage.quantization import LinearQuantization, infer_quantization

FORMAT_FLOAT, FORMAT_QUANTIZED = 1, 2
NONE_PROVISIONAL, ALL_PROVISIONAL, PARTIALLY_PROVISIONAL = range(3)
CHECKSUM_BYTES = 4
HEADER_BYTES = CHECKSUM_BYTES + 2
NO_BLOCK = b"no block"  # a sentinel, compared by identity
COMPRESSION_LEVEL = 4  # pcodec's default of 8 takes twice as long, and saves about 1%

# Quantization is tried only if the float payload exceeds both thresholds.
_SINGLE_WRITE_UNIT_PAYLOAD_BYTES = 950  # a larger payload makes the item cost more than one write unit
_INT16_BYTES_PER_VALUE_CHANGE = 2.3  # above this, 16-bit codes would be smaller

_QUANTIZATION_HEADER = struct.Struct(">ddH")  # base, scale, and the size of the compressed codes in bytes

# Version 3 of pcodec's standalone format. The size hint is 6 bits for its own width, followed by the value count.
_PCODEC_HEADER = b"pco!\x03\x00%b\x04\x01"  # magic, version, no uniform type, size hint, chunk format 4.1
_PCODEC_NO_SIZE_HINT = b"\x00"
_PCODEC_FLOAT32, _PCODEC_TERMINATOR = b"\x05", b"\x00"
_PCODEC_MONTH_HEADER_BYTES = 10  # the size hint of a month takes 2 bytes

_get_checksum, _get_body = itemgetter(slice(CHECKSUM_BYTES)), itemgetter(slice(CHECKSUM_BYTES, None))
_get_chunk = itemgetter(slice(HEADER_BYTES + _PCODEC_MONTH_HEADER_BYTES, -len(_PCODEC_TERMINATOR)))


def encode_block(values: FloatArray, provisional: BoolArray | None = None, step: float | None = None) -> bytes:
    """Encode losslessly. `step` is only a hint that the values are multiples of it, which improves compression."""
    block_format, payload = FORMAT_FLOAT, simple_compress(values, _get_chunk_config(step))
    if _is_poorly_compressed(payload, values) and (quantization := infer_quantization(values)):
        quantized_payload = _encode_quantized(quantization)
        if len(quantized_payload) < len(payload):
            block_format, payload = FORMAT_QUANTIZED, quantized_payload
    body: bytes = bytes([block_format]) + _encode_provisional(values, provisional) + payload
    return crc32(body).to_bytes(CHECKSUM_BYTES) + body


def decode_block(block: bytes, hour_count: int) -> DecodedBlock:
    """`hour_count` is the number of hours in the block's month."""
    values = np.empty(hour_count, np.float32)
    return DecodedBlock(values, decode_block_into(block, values))


def decode_block_into(block: bytes, values: FloatArray) -> BoolArray | None:
    """Decode into `values`, a contiguous array with one element per hour of the month.

    Return the mask of provisional hours, or None if there are none. Raise DataLoss if the block is corrupt.
    """
    _verify_checksums([block])
    if len(block) <= HEADER_BYTES:
        raise _make_corruption_error("it has no values")
    block_format, provisional_mode = block[CHECKSUM_BYTES:HEADER_BYTES]
    if block_format not in (FORMAT_FLOAT, FORMAT_QUANTIZED) or provisional_mode > PARTIALLY_PROVISIONAL:
        raise _make_corruption_error(f"unknown format: format byte {block_format}, provisional byte {provisional_mode}")
    payload_offset = HEADER_BYTES + ((len(values) + 7) // 8 if provisional_mode == PARTIALLY_PROVISIONAL else 0)
    if block_format == FORMAT_FLOAT:
        _decompress_into(block[payload_offset:], values)
    else:
        _decode_quantized_into(block[payload_offset:], values)
    if provisional_mode == NONE_PROVISIONAL:
        return None
    if provisional_mode == ALL_PROVISIONAL:
        return ~np.isnan(values)
    bitmap = np.frombuffer(block[HEADER_BYTES:payload_offset], np.uint8)
    return np.unpackbits(bitmap, count=len(values)).view(np.bool_)


def decode_blocks_into(blocks: Sequence[bytes], hour_counts: Sequence[int], values: FloatArray) -> BoolArray | None:
    """Decode successive months into the flat array `values`, as `decode_block_into` would. NO_BLOCK decodes as NaN.

    By pcodec's format specification, a stream is a header, independent chunks and a terminator. The chunks of adjacent
    blocks are therefore decompressed as one stream, which saves a third of the time. A block is joined in this way only
    if it has the prefix of `_get_single_chunk_prefix`. Any other is decoded on its own.

    pcodec's API does not document this use, so pyproject.toml bounds it at the tested minor release.
    """
    prefixes, offsets = map(_get_single_chunk_prefix, hour_counts), [0, *accumulate(hour_counts)]
    provisional, stop = None, 0
    for is_joinable, run in groupby(map(bytes.startswith, blocks, prefixes, repeat(CHECKSUM_BYTES))):
        start, stop = stop, stop + len(list(run))
        if is_joinable:
            _decode_joined_into(blocks[start:stop], values[offsets[start] : offsets[stop]])
            continue
        for index in range(start, stop):
            hours = slice(offsets[index], offsets[index + 1])
            if blocks[index] is NO_BLOCK:
                values[hours] = np.nan
            elif (block_provisional := decode_block_into(blocks[index], values[hours])) is not None:
                provisional = np.zeros(len(values), np.bool_) if provisional is None else provisional
                provisional[hours] = block_provisional
    return provisional


def _decode_joined_into(blocks: Sequence[bytes], values: FloatArray) -> None:
    _verify_checksums(blocks)
    _decompress_into(
        b"".join([_PCODEC_HEADER % _PCODEC_NO_SIZE_HINT, *map(_get_chunk, blocks), _PCODEC_TERMINATOR]), values
    )


def _verify_checksums(blocks: Sequence[bytes]) -> None:
    checksums = struct.pack(f">{len(blocks)}I", *map(crc32, map(_get_body, blocks)))
    if checksums != b"".join(map(_get_checksum, blocks)):
        raise _make_corruption_error("checksum mismatch")


@cache
def _get_single_chunk_prefix(hour_count: int) -> bytes:
    """Return what follows the checksum in a block of final float32 values whose first chunk has the entire month."""
    size_hint = (hour_count << 6 | hour_count.bit_length() - 1).to_bytes(2, "little")
    chunk_header = _PCODEC_FLOAT32 + (hour_count - 1).to_bytes(3, "little")
    return bytes([FORMAT_FLOAT, NONE_PROVISIONAL]) + _PCODEC_HEADER % size_hint + chunk_header


def _encode_provisional(values: FloatArray, provisional: BoolArray | None) -> bytes:
    if provisional is None:
        return bytes([NONE_PROVISIONAL])
    present = ~np.isnan(values)
    provisional = provisional & present
    if not provisional.any():
        return bytes([NONE_PROVISIONAL])
    if np.array_equal(provisional, present):
        return bytes([ALL_PROVISIONAL])
    return bytes([PARTIALLY_PROVISIONAL, *np.packbits(provisional)])


def _is_poorly_compressed(payload: bytes, values: FloatArray) -> bool:
    if len(payload) <= _SINGLE_WRITE_UNIT_PAYLOAD_BYTES:
        return False
    change_count = int(np.count_nonzero(values[1:] != values[:-1]))
    return len(payload) > _INT16_BYTES_PER_VALUE_CHANGE * change_count


def _encode_quantized(quantization: LinearQuantization) -> bytes:
    codes: bytes = simple_compress(quantization.codes, _get_chunk_config(None))
    residuals: bytes = simple_compress(quantization.residuals, _get_chunk_config(None))
    return _QUANTIZATION_HEADER.pack(quantization.base, quantization.scale, len(codes)) + codes + residuals


def _decode_quantized_into(payload: bytes, values: FloatArray) -> None:
    if len(payload) < _QUANTIZATION_HEADER.size:
        raise _make_corruption_error("cannot decompress the values")
    base, scale, codes_size = _QUANTIZATION_HEADER.unpack_from(payload)
    residuals_offset = _QUANTIZATION_HEADER.size + codes_size
    codes, residuals = np.empty((2, len(values)), np.int32)
    _decompress_into(payload[_QUANTIZATION_HEADER.size : residuals_offset], codes)
    _decompress_into(payload[residuals_offset:], residuals)
    LinearQuantization(base, scale, codes, residuals).decode_into(values)


def _decompress_into(compressed: bytes, output: NDArray[np.generic]) -> None:
    try:
        progress = simple_decompress_into(compressed, output)  # never writes past `output`, whatever size is declared
    except (RuntimeError, TypeError) as error:
        raise _make_corruption_error("cannot decompress the values") from error
    if progress.n_processed != len(output) or not progress.finished:
        raise _make_corruption_error(f"value count does not match the month's {len(output)} hours")


@lru_cache(maxsize=256)
def _get_chunk_config(step: float | None) -> object:
    mode = ModeSpec.auto() if step is None else ModeSpec.try_float_mult(float(np.float32(step)))
    return ChunkConfig(compression_level=COMPRESSION_LEVEL, mode_spec=mode)


def _make_corruption_error(cause: str) -> DataLoss:
    return DataLoss(f"a stored block is corrupt ({cause}): load its month again")
