"""What paraminit uses of other libraries' private parts. tests/compat notices when it moves."""
