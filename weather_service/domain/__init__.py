"""Grids, measures, periods and statistics, with no I/O."""
