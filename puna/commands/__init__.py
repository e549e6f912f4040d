"""One module a command: flags in, terminal output out."""
