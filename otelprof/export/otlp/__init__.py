"""Sends spans, metrics and log records over OTLP."""
