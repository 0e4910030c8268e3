"""Splits a model into stages without tracing it. docs/architecture.md tells how."""
