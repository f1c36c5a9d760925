"""What hardware there is, and what using it costs."""
