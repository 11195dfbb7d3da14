"""What one task does to one partition, and how the summaries merge."""
