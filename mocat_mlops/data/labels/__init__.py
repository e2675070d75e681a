"""Reading the labels table: outcomes, sample ids and patient groups."""
