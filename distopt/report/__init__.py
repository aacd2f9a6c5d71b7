"""`distopt report`: where the time in a timeline went."""
