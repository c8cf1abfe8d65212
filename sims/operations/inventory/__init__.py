"""The `inventory` task: ordering and shipping for a warehouse and its stores."""
