"""What privacy costs, measured side by side with peers."""
