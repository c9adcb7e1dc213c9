"""How a source becomes rows: files → records (`files`) → rows (`rows`) → a cached Dataset (`storage`).

Everything that decides what a row holds lives in this package, because its source is part of every cache key.
"""
