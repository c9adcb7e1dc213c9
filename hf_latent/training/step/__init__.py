"""What every way of training shares: its interface, the loss terms' interface, and the objective that joins them."""
