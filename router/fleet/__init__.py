"""The workers: what they are and whether they are well."""
