"""One file a command, which reads from top to bottom as the job. No stage imports another."""
