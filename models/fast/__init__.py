"""Fast mode: a small network that imitates the exact model, the pixels that it passes on, and its audit."""
