"""The rules of data-parallel training that are the same in every framework."""
