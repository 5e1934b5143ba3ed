"""The web page of `devledger ui`. The directory page/ has what the browser runs, and these modules give it data.

main      assembles a page for a cluster or a file, to be served or exported; start here
document  builds the single HTML document
server    serves the document and its JSON API on the loopback address
answers   the API's answers about the past: timeline, search, usage and suspects
fleet     the API's answer about the present, sent as updates for single nodes
mirror    a local copy of the cluster's objects, which watches keep up to date
"""
