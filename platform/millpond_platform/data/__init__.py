"""From data files to tokens."""
