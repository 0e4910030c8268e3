"""What both nodes and researchers import."""
