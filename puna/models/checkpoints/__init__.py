"""Hugging Face folders: their files, and how they are read as a GGUF of them would be."""
