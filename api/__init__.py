"""Teach CLIP new classes from a few images, or from none."""
