"""Loads ERA5 files into blocks: `readers` describes the files, `plan` splits them into tiles, `loader` stores them."""
