"""Whole language models as graphs. Nothing here is public: megaweave.hf puts them to use."""
