"""`dac train`: adversarial training of any image classifier."""
