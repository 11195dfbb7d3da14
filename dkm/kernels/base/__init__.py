"""The compiler, the vector type, and rows as every kernel sees them."""
