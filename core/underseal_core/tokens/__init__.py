"""Privacy Pass, token type 2: RFC 9577, RFC 9578 and the generic batches of the batch draft."""
