"""`Curriculum(attack)` with no other argument, against fixed-strength training on small tasks."""
