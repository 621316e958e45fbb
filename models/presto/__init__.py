"""Presto: its tokens, encoder and decoder, and the ways to train and run them."""
