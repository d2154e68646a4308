"""`save`: from the regions that ranks hold, straight into the files of a Hub-style folder."""
