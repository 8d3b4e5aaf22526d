"""ImportComponents. It stages the rows on disk, validates all of them, and then writes parents before children."""
