"""Build any PyTorch model lazily, shard it, and get exactly the weights of a plain build."""
