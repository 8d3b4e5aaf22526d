"""File format readers. Each describes a file as variables, whose values are read lazily for each tile."""
