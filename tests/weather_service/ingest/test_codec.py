from unittest.mock import Mock
from zlib import crc32

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from common.errors import DataLoss
from tests.weather_service.ingest.writers import make_temperatures
from weather_service.domain.measures import MEASURES, find_known_measure
from weather_service.ingest.rounding import get_rounding
from weather_service.storage import codec

BLOCK = codec.encode_block(make_temperatures(744, 1, 1).ravel(), np.arange(744) > 700)
ROUNDED_MEASURES = [measure for measure in MEASURES if measure.compact_step]
seeds = st.integers(0, 2**32)


def make_unpacked_wind(seed, scale=3.1e-4, offset=1.234567):
    return (np.random.default_rng(seed).normal(0, 9000, 744).round() * scale + offset).astype("f4")


def make_lognormal_block(seed, scale):
    return (np.random.default_rng(seed).lognormal(0, 1, (1, 744)) * scale).astype("f4")


def prepend_checksum(body):
    return crc32(body).to_bytes(4) + body


@given(st.sampled_from([672, 696, 720, 744]).flatmap(lambda n: st.tuples(arrays("u4", n), arrays(bool, n))))
def test_bit_patterns_and_flags_round_trip(bits_and_flags):
    bits, flags = bits_and_flags
    values = bits.view("f4")
    decoded = codec.decode_block(codec.encode_block(values, flags), len(values))
    assert decoded.values.tobytes() == bits.tobytes()
    expected = flags & ~np.isnan(values)
    assert np.array_equal(decoded.provisional, expected) if expected.any() else decoded.provisional is None


@given(seeds, st.floats(1e-30, 1e30), st.floats(-3e4, 3e4), st.lists(st.floats(width=32), max_size=3))
def test_unpacked_int16_with_outliers_round_trips(seed, scale, offset, outliers):
    values = make_unpacked_wind(seed, scale, offset * scale)
    values[: len(outliers)] = outliers
    assert codec.decode_block(codec.encode_block(values), 744).values.tobytes() == values.tobytes()


@given(seeds)
def test_unpacked_int16_takes_two_write_units(seed):
    assert len(codec.encode_block(make_unpacked_wind(seed))) < 1950


@given(st.integers(0, len(BLOCK) - 1), st.integers(1, 255))
def test_corrupt_or_truncated_block_raises_data_loss(position, xor_mask):
    corrupted = bytearray(BLOCK)
    corrupted[position] ^= xor_mask
    for block in (bytes(corrupted), BLOCK[:position]):
        with pytest.raises(DataLoss):
            codec.decode_block(block, 744)


@pytest.mark.parametrize("block", [BLOCK, codec.encode_block(make_unpacked_wind(1))], ids=["floats", "quantized"])
def test_corrupt_body_with_valid_checksum_raises_only_data_loss(block):
    rejected_count = 0
    for position in range(4, 160):
        for xor_mask in (1, 128, 255):
            corrupted = bytearray(block)
            corrupted[position] ^= xor_mask
            try:
                with np.errstate(all="ignore"):
                    codec.decode_block(prepend_checksum(bytes(corrupted[4:])), 744)
            except DataLoss:
                rejected_count += 1
    assert rejected_count > 20


@pytest.mark.parametrize("length", [743, 745, 5_000_000])
def test_wrong_value_count_raises_data_loss(length):
    with pytest.raises(DataLoss, match="value count does not match"):
        codec.decode_block(codec.encode_block(np.zeros(length, "f4")), 744)


@given(seeds, st.sampled_from(ROUNDED_MEASURES), st.floats(-2, 4.5))
def test_compact_error_is_within_one_step(seed, measure, magnitude):
    rounding = get_rounding(measure)
    values = make_lognormal_block(seed, 10**magnitude * rounding.step)
    assert np.abs(rounding.round_blocks(values)[0] - values).max() <= rounding.step


@given(seeds, st.sampled_from(ROUNDED_MEASURES), st.floats(-2, 4.5))
def test_compact_rounding_is_independent_of_load_split(seed, measure, magnitude):
    rounding = get_rounding(measure)
    values = make_lognormal_block(seed, 10**magnitude * rounding.step)
    rounded, steps = rounding.round_blocks(values)
    early, late = (rounding.round_blocks(chunk)[0] for chunk in np.split(values, [24], axis=1))
    merged, merged_steps = rounding.round_blocks(np.hstack([early, late]))
    assert (merged.tobytes(), merged_steps) == (rounded.tobytes(), steps)


@pytest.mark.parametrize("metres", [1e-6, 1e-5, 1e-4, 1e-3, 1e-2])
def test_compact_preserves_sparse_precipitation_total(metres):
    values = np.zeros((1, 744), "f4")
    values[0, 100:103] = np.array([1, 0.377, 0.0713]) * metres
    assert get_rounding(find_known_measure("tp")).round_blocks(values)[0].sum() == pytest.approx(values.sum(), rel=1e-3)


def make_mixed_blocks(kinds):
    """Return the blocks, hour counts, values and provisional mask of a month for each (kind, hour count)."""
    blocks, all_values, masks = [], [], []
    for seed, (kind, hour_count) in enumerate(kinds):
        values = make_unpacked_wind(seed) if kind == "quantized" else make_lognormal_block(seed, 1)[0]
        values = values[:hour_count] * np.float32(np.nan if kind == "absent" else 1)
        mask = (np.arange(hour_count) > 600) & (kind == "provisional")
        blocks.append(codec.NO_BLOCK if kind == "absent" else codec.encode_block(values, mask))
        all_values.append(values)
        masks.append(mask)
    return blocks, [hour_count for _, hour_count in kinds], np.concatenate(all_values), np.concatenate(masks)


block_kinds = st.sampled_from(["floats", "floats", "quantized", "provisional", "absent"])


@given(st.lists(st.tuples(block_kinds, st.sampled_from([672, 696, 720, 744])), min_size=1, max_size=8))
def test_mixed_blocks_round_trip(kinds):
    blocks, hour_counts, expected_values, expected_mask = make_mixed_blocks(kinds)
    values = np.empty_like(expected_values)
    mask = codec.decode_blocks_into(blocks, hour_counts, values)
    np.testing.assert_array_equal(values, expected_values)
    assert np.array_equal(mask, expected_mask) if expected_mask.any() else mask is None


def test_adjacent_float_blocks_are_one_stream(monkeypatch):
    blocks, hour_counts, values, _ = make_mixed_blocks([("floats", count) for count in (672, 696, 720, 744)])
    decompress = Mock(wraps=codec.simple_decompress_into)
    monkeypatch.setattr(codec, "simple_decompress_into", decompress)
    codec.decode_blocks_into(blocks, hour_counts, values)
    assert decompress.call_count == 1


@given(st.integers(0, 1000), st.integers(1, 255))
def test_corrupt_block_among_others_raises_data_loss(position, xor_mask):
    blocks, hour_counts, values, _ = make_mixed_blocks([("floats", 744)] * 3)
    corrupted = bytearray(blocks[1])
    corrupted[position] ^= xor_mask
    for block in (bytes(corrupted), blocks[1][:position]):
        with pytest.raises(DataLoss):
            codec.decode_blocks_into([blocks[0], block, blocks[2]], hour_counts, values)


def test_wrong_value_counts_do_not_cancel_out():
    blocks, _, values, _ = make_mixed_blocks([("floats", 744), ("floats", 720)])
    with pytest.raises(DataLoss, match="value count does not match"):
        codec.decode_blocks_into(blocks, [720, 744], values)
