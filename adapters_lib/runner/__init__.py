"""Infrastructure that all recipes share. `recipe.py` defines what a recipe provides."""
