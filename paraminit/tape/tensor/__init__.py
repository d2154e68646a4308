"""The placeholder tensor, and the storage that its views share."""
