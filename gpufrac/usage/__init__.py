"""`gpufrac usage`: `queries` asks Prometheus, `report` adds up, `prices` prices, and `formats` writes."""
