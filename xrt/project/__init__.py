"""Configuration, many models, clusters and the cache."""
