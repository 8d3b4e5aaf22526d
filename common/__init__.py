"""Code that both services share: the store, the server lifecycle, errors and settings."""
