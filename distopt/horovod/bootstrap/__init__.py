"""The folder that `install()` puts on the path of child processes."""
