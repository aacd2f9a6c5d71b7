"""distopt as a backend of torch.distributed. `_distopt_torch.py` registers it."""
