"""Model files, to and from plain data. A format's library is imported when first needed."""
