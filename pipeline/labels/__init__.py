"""From a label file to the pixels that it labels."""
