"""Functions that edit a Region, as `graph.py` describes it. `driver.py` holds their order."""
