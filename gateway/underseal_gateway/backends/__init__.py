"""The model servers behind a gateway, in its own machine or in another."""
