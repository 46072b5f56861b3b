"""The four kinds of component, their config fields, and how they are found."""
