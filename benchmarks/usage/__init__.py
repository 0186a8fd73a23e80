"""How long `gpufrac usage` takes over a month of a large cluster."""
