"""Building, sharding and running the models."""
