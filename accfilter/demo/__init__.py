"""A self-contained demonstration, on made-up mail from reserved addresses and domains."""
