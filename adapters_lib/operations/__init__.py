"""The commands that work on every recipe, behind the functions of `api`."""
