"""What the objectives on packed rows of text share."""
