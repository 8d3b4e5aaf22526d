"""The stored format and the rules that need no I/O."""
