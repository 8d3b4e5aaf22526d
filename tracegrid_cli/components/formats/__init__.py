"""Parts list file formats. `reader` parses a file into Row messages, and `writer` serializes them.

Only the CLI imports this package.
"""
