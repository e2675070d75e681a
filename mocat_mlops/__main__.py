"""The entry point of `python -m mocat_mlops`."""

from mocat_mlops.cli.main import main

main()
