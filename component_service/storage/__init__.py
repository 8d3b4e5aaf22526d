"""Reads components and their ledgers from the store."""
