"""Every setting and default, declared once."""
