"""What `megaweave finetune` does."""
