"""One file a command. No stage imports another."""
