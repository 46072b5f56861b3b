"""A dataset's sentences as rows of one length, with their annotation."""
