"""Map and tree reduce, the partition plan, the memory budget, worker caches and clusters."""
