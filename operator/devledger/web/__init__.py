"""The web page of `devledger ui`. The directory page/ has what the browser runs, and these modules give it data.

main          assembles a page for a cluster or a file, to be served or exported; start here
document      builds the single HTML document
server        serves the document and its JSON API on the loopback address
export        chooses the answers that an exported file contains
tenant        confines an export to what one namespace's tenant may see
saved_past    chooses the source for a period of saved files
mirror        a local copy of the cluster's objects, which watches keep up to date
device_names  finds the few nodes that a question about one device must read
troubles      tells the page why a request has failed

The answers of the views:
fleet         the present; live_fleet sends it as updates for single nodes
device_notes  a device's idle holders, strangers and running test, for the fleet
answers       the timeline, and the filter and the JSON that all answers about the past share
search        the holds that a text names
bills         usage, with its costs and its CSV
ranking       the suspects
explanations  the verdict on a run, and a device's own page
"""
