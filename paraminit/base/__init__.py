"""General tools that the other folders share. They know nothing of models or ranks."""
