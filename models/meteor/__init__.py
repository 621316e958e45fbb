"""METEOR: a chip classifier that is meta-trained once, and then adapted from a few examples."""
