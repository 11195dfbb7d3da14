"""Speed and memory measurements. Run each module with `python -m benchmarks.NAME --help`."""
