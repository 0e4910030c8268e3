"""What only researchers import."""
