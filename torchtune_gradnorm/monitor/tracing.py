"""Finding where a value that is not finite began."""
