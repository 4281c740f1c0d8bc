"""Utilities shared by every layer: errors, files, images, logging and registries."""
