"""The result of each step, which the step returns, prints with `--json`, and stores as result.json."""
