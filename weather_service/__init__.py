"""Hourly ERA5 history for the grid cell nearest a point."""
