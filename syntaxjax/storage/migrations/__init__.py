"""Old stored data, upgraded as it is read. Nothing above `storage` knows a version."""
