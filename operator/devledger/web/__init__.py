"""The page of `devledger ui`."""
