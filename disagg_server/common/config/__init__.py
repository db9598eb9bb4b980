"""The YAML config: its models, its loading and its error messages."""
