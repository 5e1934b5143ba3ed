"""The page of `devledger ui`. page/ has what the browser runs, and the modules here give it the queries' answers."""
