"""What findings claim of the account of time, and how each moment is given to only one of them."""
