"""Small recorded runs, each with what is true of it. See README.md here."""
