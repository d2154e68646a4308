"""The steps in one recipe, its cost, and the command line."""
