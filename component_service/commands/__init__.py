"""Every write is a list of changes, which the planner converts to transactions."""
