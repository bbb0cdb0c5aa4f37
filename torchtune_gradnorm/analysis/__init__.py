"""What the records of a run say about its health."""
