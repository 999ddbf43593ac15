"""The workers: which there are, what they are, and whether they are well."""
