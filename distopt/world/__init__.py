"""Who the ranks are, and how a process joins and leaves them."""
