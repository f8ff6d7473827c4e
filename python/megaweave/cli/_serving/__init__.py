"""What `megaweave serve` does."""
