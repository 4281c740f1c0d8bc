"""Tools for judging a fitted model: near-duplicate detection, calibration, and detection of unknown images."""
