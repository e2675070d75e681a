"""The table reader that training and scoring share. `table.py` is its entry point."""
