"""The DynamoDB cost of blocks, and the estimated cost of a plan."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from common.store.limits import compute_item_bytes, compute_write_units
from weather_service.ingest.cells import CellSet
from weather_service.ingest.plan import LoadPlan
from weather_service.ingest.staging import requires_staging
from weather_service.ingest.tiles import BlockTuple, Tile, encode_tile
from weather_service.ingest.variables import Float64Array
from weather_service.storage.catalog import Block

# On-demand prices in us-east-1.
DOLLARS_PER_WRITE_UNIT = 0.625 / 1e6
STORAGE_DOLLARS_PER_BYTE_MONTH = 0.25 / 1024**3
RECOVERY_DOLLARS_PER_BYTE_MONTH = 0.20 / 1024**3  # point-in-time recovery, which every table has
STORAGE_OVERHEAD_BYTES_PER_ITEM = 100

MAX_EXACT_ESTIMATE_VALUES = 30_000_000  # a larger plan is sampled
SAMPLE_TILES_PER_MEASURE = 24
SAMPLE_VALUES_PER_TILE = 400_000
GOLDEN_RATIO_CONJUGATE = 0.618034  # its multiples modulo 1 do not alias with a regular grid

_ATTRIBUTE_NAME_BYTES = compute_item_bytes(Block("", "", b""))


@dataclass(frozen=True)
class Cost:
    items: int = 0
    bytes: int = 0
    write_units: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.items + other.items, self.bytes + other.bytes, self.write_units + other.write_units)

    def __mul__(self, factor: float) -> Cost:
        return Cost(round(self.items * factor), round(self.bytes * factor), round(self.write_units * factor))

    @property
    def dollars_to_write(self) -> float:
        return self.write_units * DOLLARS_PER_WRITE_UNIT

    @property
    def dollars_per_month(self) -> float:
        billed_bytes = self.bytes + self.items * STORAGE_OVERHEAD_BYTES_PER_ITEM
        return billed_bytes * (STORAGE_DOLLARS_PER_BYTE_MONTH + RECOVERY_DOLLARS_PER_BYTE_MONTH)


def compute_cost(blocks: Iterable[BlockTuple]) -> Cost:
    sizes = [_ATTRIBUTE_NAME_BYTES + len(cell) + len(sort_key) + len(data) for cell, sort_key, data in blocks]
    return Cost(len(sizes), sum(sizes), sum(map(compute_write_units, sizes)))


def is_estimate_exact(plan: LoadPlan) -> bool:
    return plan.value_count <= MAX_EXACT_ESTIMATE_VALUES


def estimate_cost(plan: LoadPlan) -> Cost:
    """Encode every tile of a small plan. For a large plan, extrapolate from a sample of each measure's blocks."""
    tiles_by_measure = defaultdict(list)
    for tile in plan.iter_tiles():
        tiles_by_measure[tile.measure_name].append(tile)
    total = Cost()
    for tiles in tiles_by_measure.values():
        sample = tiles if is_estimate_exact(plan) else _sample_tiles(tiles)
        sample_cost = sum(
            (compute_cost(blocks.complete + blocks.partial) for blocks in map(encode_tile, sample)), Cost()
        )
        total += sample_cost * (sum(map(_count_cell_months, tiles)) / sum(map(_count_cell_months, sample)))
    return total


def _count_cell_months(tile: Tile) -> int:
    return len(tile.file_cells) * len(tile.months)


def _sample_tiles(tiles: Sequence[Tile]) -> list[Tile]:
    """Select tiles in proportion to their size, so that every value has the same probability of being sampled."""
    # Sampling a tile that requires staging decodes complete fields, which is slow.
    sample_count = 1 if any(map(requires_staging, tiles)) else SAMPLE_TILES_PER_MEASURE
    cumulative_sizes = np.cumsum([_count_cell_months(tile) for tile in tiles])
    positions = _generate_sample_fractions(sample_count) * cumulative_sizes[-1]
    indexes, weights = np.unique(np.searchsorted(cumulative_sizes, positions), return_counts=True)
    values_per_sample = SAMPLE_VALUES_PER_TILE * SAMPLE_TILES_PER_MEASURE // sample_count
    return [
        _subsample_cells(tiles[index], values_per_sample * int(weight))
        for index, weight in zip(indexes, weights, strict=True)
    ]


def _subsample_cells(tile: Tile, value_count: int) -> Tile:
    fractions = _generate_sample_fractions(max(1, value_count // tile.hour_count))
    indexes = np.unique((fractions * len(tile.file_cells)).astype(np.int64))
    file_cells, grid_cells = (
        CellSet(*(axis[indexes] for axis in cells.flatten_indexes())) for cells in (tile.file_cells, tile.grid_cells)
    )
    return replace(tile, file_cells=file_cells, grid_cells=grid_cells)


def _generate_sample_fractions(count: int) -> Float64Array:
    """Return `count` terms of a low-discrepancy sequence in [0, 1)."""
    return (0.5 + np.arange(count, dtype=np.float64) * GOLDEN_RATIO_CONJUGATE) % 1
