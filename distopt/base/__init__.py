"""What every other package uses: the errors, the logger, and checks of arguments."""
