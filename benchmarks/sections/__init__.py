"""One measure a module: its `trial` runs in the process of a contender, and `report` prints the table."""
