"""Setting a site up, and checking it. Postfix's files are read, and never written."""
