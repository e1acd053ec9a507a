"""What dac is compared with: other packages, published methods and plain scripts."""
