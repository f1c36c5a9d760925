"""From files to rows: a module for each family of formats."""
