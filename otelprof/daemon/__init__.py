"""The exporter process: it receives a job's results, sees it die, and keeps and uploads its files."""
