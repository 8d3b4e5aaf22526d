"""Reads of blocks."""

from collections.abc import Sequence
from itertools import product, starmap

from common.store import Store
from weather_service.domain.months import MAX_MONTH, MIN_MONTH, Month
from weather_service.storage.catalog import Dataset, format_sort_key, make_sort_key_range

MAX_MONTHS_PER_QUERY = 300  # a block is at most 3 KB, so the result is a single page


async def query_blocks(
    store: Store, dataset: Dataset, cell_keys: Sequence[str], measure: str, months: range
) -> list[dict[Month, bytes]]:
    """Return each cell's encoded blocks by month, omitting months with no block. The queries are concurrent."""
    table = dataset.block_table
    if len(cell_keys) == len(months) == 1:  # a get costs the same as a query, and is batched with other gets
        block = await store.get(table, (cell_keys[0], format_sort_key(measure, months[0])))
        return [{} if block is None else {months[0]: block.data}]
    subranges = [months[start : start + MAX_MONTHS_PER_QUERY] for start in range(0, len(months), MAX_MONTHS_PER_QUERY)]
    key_ranges = [make_sort_key_range(measure, subrange[0], subrange[-1]) for subrange in subranges]
    results = await store.query_many(starmap(table.query, product(cell_keys, key_ranges)))
    blocks_by_cell: list[dict[Month, bytes]] = [{} for _ in cell_keys]
    for (cell_blocks, subrange), blocks in zip(product(blocks_by_cell, subranges), results, strict=True):
        block_months = subrange if len(blocks) == len(subrange) else [block.month_index for block in blocks]
        cell_blocks.update(zip(block_months, [block.data for block in blocks], strict=True))
    return blocks_by_cell


async def batch_get_blocks(
    store: Store, dataset: Dataset, cell_keys: Sequence[str], measure: str, months: range
) -> list[dict[Month, bytes]]:
    """Return the result of `query_blocks`. This takes fewer requests, but a read unit for every block."""
    sort_keys = [format_sort_key(measure, month) for month in months]
    blocks = await store.get_many(dataset.block_table, list(product(cell_keys, sort_keys)))
    blocks_by_cell: list[dict[Month, bytes]] = [{} for _ in cell_keys]
    for (cell_blocks, month), block in zip(product(blocks_by_cell, months), blocks, strict=True):
        if block is not None:
            cell_blocks[month] = block.data
    return blocks_by_cell


async def has_any_block(store: Store, dataset: Dataset, cell_key: str, measure: str) -> bool:
    """Return whether the cell has a block of `measure` for any month."""
    query = dataset.block_table.query(cell_key, make_sort_key_range(measure, MIN_MONTH, MAX_MONTH), page_size=1)
    blocks, cursor = await store.query_page(query)
    while not blocks and cursor is not None:
        blocks, cursor = await store.query_page(query, cursor)
    return bool(blocks)
