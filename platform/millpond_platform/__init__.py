"""What Millpond knows and decides: recipes, tokens, plans and run folders. Not public."""
