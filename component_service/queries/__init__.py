"""One module per read RPC. Each verifies that its reads are consistent, and builds the response messages."""
