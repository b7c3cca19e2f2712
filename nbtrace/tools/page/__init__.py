"""The inspector: a report as one HTML page. Python gathers the data, and scripts show it."""
