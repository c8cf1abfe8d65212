"""Run storage: the run directory, its schema, locking and object stores."""
