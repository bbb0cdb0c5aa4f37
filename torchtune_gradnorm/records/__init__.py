"""The stored formats, with one writer and one reader. docs/records.md describes them."""
