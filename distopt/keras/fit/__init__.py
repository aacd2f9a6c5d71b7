"""What distopt adds to `fit`, where an optimizer alone cannot see enough."""
