"""Intel Gaudi. Importing this package loads neither torch nor the vendor's software."""
