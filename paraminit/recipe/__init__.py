"""The steps of a job in one recipe: `Config` and `prepare`."""
