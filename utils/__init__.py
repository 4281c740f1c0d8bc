"""Plumbing that every layer shares: errors, files and registries."""
