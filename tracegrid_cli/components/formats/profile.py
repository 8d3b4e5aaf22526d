"""Samples the values of each column, as evidence for its role."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, islice
from operator import itemgetter

from tracegrid_cli.components.formats.headings import Heading, classify_heading

SAMPLE_SIZE = 1000
MAX_REFERENCED_COLUMNS = 20


@dataclass(eq=False)
class Column:
    index: int
    name: str
    rows: list[Sequence[str]]
    """The first SAMPLE_SIZE rows in which this column is not empty."""

    @property
    def heading(self) -> Heading:
        return classify_heading(self.name)

    @cached_property
    def values(self) -> list[str]:
        return [cells[self.index].strip() for cells in self.rows]

    @cached_property
    def is_unique(self) -> bool:
        return 0 < len(set(self.values)) == len(self.values)

    def get_values_unlike(self, other: Column) -> list[str]:
        """Return the sampled values that differ from the cell of `other` in the same row."""
        return [
            value for value, cells in zip(self.values, self.rows, strict=True) if value != cells[other.index].strip()
        ]


class TableProfile:
    """Reads the entire table at most twice, in bounded memory: a parent's row can be far from its children's."""

    def __init__(
        self, names: Sequence[str], iter_rows: Callable[[], Iterable[Sequence[str]]], null_texts: Collection[str]
    ) -> None:
        """Each call of `iter_rows` restarts at the first data row. Every row has one cell for each of `names`."""
        self._iter_rows = iter_rows
        self.columns = [Column(index, name, []) for index, name in enumerate(names)]
        empty_texts, incomplete_columns = {"", *null_texts}, self.columns
        for batch in batched(iter_rows(), SAMPLE_SIZE, strict=False):
            for column in incomplete_columns:
                index = column.index
                if not empty_texts.issuperset(map(itemgetter(index), batch)):
                    filled_rows = (cells for cells in batch if cells[index].strip() not in empty_texts)
                    column.rows += islice(filled_rows, SAMPLE_SIZE - len(column.rows))
            incomplete_columns = [column for column in incomplete_columns if len(column.rows) < SAMPLE_SIZE]
            if not incomplete_columns:
                break

    def find_references(self, sources: Sequence[Column], targets: Sequence[Column]) -> list[tuple[Column, Column]]:
        """Return each (source, target) for which over half of the source's sample is in other rows of the target."""
        targets = targets[:MAX_REFERENCED_COLUMNS]
        sampled_values = {value for source in sources for value in source.values}
        if not sampled_values or not targets:
            return []
        values_by_target = {target: set[str]() for target in targets}
        for batch in batched(self._iter_rows(), SAMPLE_SIZE, strict=False):
            for target, target_values in values_by_target.items():
                target_values |= sampled_values.intersection(map(str.strip, map(itemgetter(target.index), batch)))
        return [
            (source, target)
            for source in sources
            for target, target_values in values_by_target.items()
            if not target_values.isdisjoint(source.values)
            and (values := source.get_values_unlike(target))
            and 2 * sum(value in target_values for value in values) > len(values)
        ]
