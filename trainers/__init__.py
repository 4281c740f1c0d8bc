"""One file per method. Each registers itself; nothing needs importing here."""
