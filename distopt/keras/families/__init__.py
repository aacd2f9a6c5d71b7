"""The subclasses that make an optimizer distributed. Its own class tells its family."""
