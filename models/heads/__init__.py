"""What turns a pixel's features into classes or values, and says how far to trust them."""
