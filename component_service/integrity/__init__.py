"""CheckComponents. It finds and repairs data that contradicts the parent links, as after a point-in-time restore."""
