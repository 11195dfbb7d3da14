"""Stored jobs: the engine, joined to a result, its checkpoints and its lock."""
