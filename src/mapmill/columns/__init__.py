"""Python values as Arrow columns, and checksummed files of them."""
