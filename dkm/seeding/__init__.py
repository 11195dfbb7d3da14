"""Where the centres start."""
