"""Sources in; results and checkpoints out."""
