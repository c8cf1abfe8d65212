"""The `transfer-line` task: production and maintenance control of serial machines."""
