"""Rendering a report as HTML, tables and files."""
