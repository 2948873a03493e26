"""Reading from other parties: the vendors, the log and a platform's attest server."""
