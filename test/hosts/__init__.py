"""Jobs that span several hosts."""
