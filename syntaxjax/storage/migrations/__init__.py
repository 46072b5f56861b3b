"""Old stored data, upgraded as it is read."""
