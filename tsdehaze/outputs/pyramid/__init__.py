"""Planning and rendering tile pyramids."""
