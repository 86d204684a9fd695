"""Entry point of `python -m trainyard`."""

from trainyard.cli import main

main()
