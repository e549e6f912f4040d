"""A model in another type: as a GGUF, as a checkpoint's folder, or only in memory as it loads."""
