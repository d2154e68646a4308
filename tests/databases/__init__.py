"""torch's own databases of operators and modules, run in a block against plain execution."""
