"""`dac demo`: clean, PGD-10 and curriculum training, side by side."""
