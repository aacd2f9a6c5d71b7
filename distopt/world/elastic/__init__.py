"""A job whose ranks come and go. It is a series of generations, each of fixed ranks."""
