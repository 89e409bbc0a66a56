"""One package per device. `catalog` lists them."""
