FLOAT_NAMES: frozenset[str]
