"""Presto and the heads that sit on it: arrays in, arrays out."""
