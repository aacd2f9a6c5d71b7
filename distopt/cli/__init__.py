"""The commands: `distoptrun` and `distopt doctor`."""
