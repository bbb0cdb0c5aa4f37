"""The datasets, and the micro-batches that are made from them."""
