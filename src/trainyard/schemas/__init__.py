"""Settings, results, recipes and the migrations of stored formats. No module in this package imports PyTorch."""
