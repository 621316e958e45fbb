"""Presto's encoder as one compiled function, in which a pixel's tokens never leave the core's cache."""
