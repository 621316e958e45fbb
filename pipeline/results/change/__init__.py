"""What has changed between two periods' maps, told apart from their errors."""
