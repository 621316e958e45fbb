"""Training an encoder: its samples, and the loop that Ray Train runs."""
